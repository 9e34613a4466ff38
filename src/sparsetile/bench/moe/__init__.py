"""The benchmarks of MoE smooth-quant and of the layer built on it."""

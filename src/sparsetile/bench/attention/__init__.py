"""The benchmarks of dense and block-sparse attention, and of decoding."""

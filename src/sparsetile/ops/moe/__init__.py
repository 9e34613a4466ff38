"""Smooth-quant for mixtures of experts, and the 8-bit layer built on it. docs/moe.md describes both."""

"""Smooth-quant for mixtures of experts, and the 8-bit layer built on it. docs/guides/moe.md describes both."""

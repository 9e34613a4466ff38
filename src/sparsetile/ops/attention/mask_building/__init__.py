"""Builds a block mask from values that may live on the GPU: numbers, indices, or a pattern for each head."""

"""Turns a pattern for each head (dense, streaming or block-sparse) into a block mask and into token windows."""

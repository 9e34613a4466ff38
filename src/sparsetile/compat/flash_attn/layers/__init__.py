"""Layers that programs import beside the attention functions."""

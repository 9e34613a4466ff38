"""Choosing the blocks that matter from the queries and keys themselves."""

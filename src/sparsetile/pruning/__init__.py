"""Prunes whole models to 2:4, and saves and loads them."""

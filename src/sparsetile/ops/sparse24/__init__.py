"""Matrices with at most two non-zeros in every four columns, and their GEMMs."""

"""Helpers that benchmark scripts import."""

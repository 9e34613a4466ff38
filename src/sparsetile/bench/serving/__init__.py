"""The batches that a serving engine makes, over a paged cache."""

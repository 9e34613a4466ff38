"""`select_blocks`, timed against the dense attention that it is there to avoid."""

"""Dense, windowed, streaming and block-sparse attention: one algorithm on three back ends."""

"""The benchmark of the 2:4 product, and the search for its fastest tiling."""

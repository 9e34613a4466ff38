"""Those that the original writes in Triton."""

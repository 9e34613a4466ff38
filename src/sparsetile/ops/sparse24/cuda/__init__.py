"""The two back ends in CUDA C++. They read the same packed weight, and share their parameters and epilogue."""

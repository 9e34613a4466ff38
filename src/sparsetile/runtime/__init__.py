"""Choice of back end, and compiling, caching and launching CUDA C++. Knows no operation."""

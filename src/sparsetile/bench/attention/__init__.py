"""The attention benchmarks: `cases` says what to run, `problem` makes the tensors, and `jobs` lines up the race."""

"""The benchmark harness.

The modules directly in this package measure, show and write, and know no operation. An operation joins with a package,
such as `attention`, that turns its cases into `runner.Job`s. Its modules have these names, where it needs them:

- `cases`: what to run, with no tensors;
- `problem`: a case's tensors;
- `reference`: the plain formula, and the check of a result;
- `peers`: `FAMILIES` for `--peers`, the peers' calls, and which of them are here;
- `jobs`: `make_jobs`, which lines up the race.
"""

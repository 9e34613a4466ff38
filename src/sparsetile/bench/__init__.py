"""The benchmarks.

`timing`, `limits` and `runner` measure, `results` holds what they found, and `text`, `chart`, `page` and `files` show
and write it. None of them knows an operation. Each other module lists one benchmark's cases, peers and check, and turns
the cases into `runner.Job`s.
"""

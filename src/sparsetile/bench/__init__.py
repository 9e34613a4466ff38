"""The benchmark harness.

The modules directly in this package measure, show and write, and know no operation. An operation joins with a package,
such as `attention`, that turns its cases into `runner.Job`s.
"""

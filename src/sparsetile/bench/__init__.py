"""The benchmark harness.

`timing`, `limits`, `runner`, `results`, `table`, `plot` and `files` know no operation. An operation joins with a
package, such as `attention`, that turns its cases into `runner.Job`s.
"""

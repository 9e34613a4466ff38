"""Rows with made-up times, as the runner records them."""

from unittest import mock

import torch

from sparsetile.bench import runner
from sparsetile.bench.limits import Work
from sparsetile.bench.timing import Effort, Timing


def row(parameters, ms, limit_ms, peers=None, variants=None, dense_ms=None, facts=None):
    """`peers` and `variants` give each one's milliseconds."""

    def trial(ms, peers, variants):
        contenders = ({name: lambda t=t: t for name, t in (times or {}).items()} for times in (peers, variants))
        return lambda: runner.Trial(Work(1e14, 1e9, torch.float16), lambda: ms, *contenders, facts or {})

    report = mock.Mock(rows=[])
    report.limits.least_ms.return_value = limit_ms
    job = runner.Job(parameters, [trial(ms, peers, variants)], dense_ms and trial(dense_ms, {}, {}))
    with mock.patch.object(runner, "race", lambda times, *_: {n: Timing(t, 40.0, False, 5) for n, t in times.items()}):
        runner.run([job], report, Effort())
    return report.rows[0] | {"backend": "portable"}


def failed_row(parameters, status, detail=""):
    return parameters | {"status": status, "detail": detail}

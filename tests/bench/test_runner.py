import pytest
import torch

from sparsetile.bench import runner
from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.results import Report, Status, left_out
from sparsetile.bench.runner import CheckFailedError, Job, NotApplicableError, Trial
from sparsetile.bench.timing import Effort, Timing


@pytest.fixture(autouse=True)
def calls_state_their_time(monkeypatch):
    monkeypatch.setattr(runner, "race", lambda calls, *_: {n: Timing(c(), None, False, 1) for n, c in calls.items()})


def contender(outcome):
    def prepare():
        if isinstance(outcome, BaseException):
            raise outcome
        return lambda: outcome

    return prepare


def trial(ours, flops=4e9, **peers):
    work = Work(flops, 1e6, torch.float32)
    return lambda: Trial(work, contender(ours), {name: contender(ms) for name, ms in peers.items()})


def run(*jobs):
    report = Report("Test", {"device": "CPU"}, Limits(torch.device("cpu"), 10.0, {"float32": 4.0}))
    runner.run(jobs, report, Effort())
    return report


def test_a_row_is_the_mean_of_its_trials_beside_the_fastest_dense_kernel():
    job = Job({"n": 1}, [trial(1.0, a=3.0, b=9.0), trial(3.0, a=5.0, b=9.0)], dense=trial(20.0, 16e9, a=8.0))
    (record,) = run(job).rows
    expected = {"ms": 2, "tflops": 2, "share_of_limit": 0.5, "dense_ms": 8, "dense_tflops": 2, "speedup": 4}
    expected |= {"dense_equivalent_tflops": 8, "a ms": 4, "b over ours": 4.5, "fastest peer over ours": 2}
    assert {key: record[key] for key in expected} == pytest.approx(expected)
    assert (record["dense_kernel"], record["fastest_peer"]) == ("a", "a")


def test_the_json_keeps_the_fields_of_version_1():
    document = run(Job({"n": 1}, [trial(1.0, a=3.0, b=MemoryError())], dense=trial(2.0))).document()
    assert ", ".join(document) == (
        "format_version, title, interrupted, environment, limits, absent_peers, time_over_ours, rows"
    )
    assert ", ".join(document["rows"][0]) == (
        "n, status, detail, backend, ms, tflops, gbps, share_of_limit, host_us, cuda_graph, timed_calls, dense_kernel, "
        "dense_ms, dense_tflops, dense_equivalent_tflops, speedup, a ms, a host_us, a over ours, fastest_peer, "
        "fastest peer over ours, b left out"
    )


def test_the_host_is_timed_once_for_a_row(monkeypatch):
    asked = []

    def race(calls, device, effort, host):
        asked.append(host)
        return {name: Timing(call(), 10 * call() if host else None, False, 1) for name, call in calls.items()}

    monkeypatch.setattr(runner, "race", race)
    (record,) = run(Job({}, [trial(1.0, a=3.0), trial(2.0, a=4.0)], dense=trial(9.0))).rows
    assert asked == [True, False, False] and (record["host_us"], record["a host_us"]) == (10, 30)


def test_the_summary_takes_the_fastest_peer_of_each_case():
    report = run(Job({"n": 1}, [trial(1.0, a=0.5, b=3.0)]), Job({"n": 2}, [trial(1.0, a=9.0, b=8.0)]))
    assert report.ratios()["fastest peer"] == pytest.approx((2, 2.0, 0.5, 8.0))


def test_a_dense_baseline_is_timed_once_for_each_key():
    built = []

    def dense():
        built.append(1)
        return trial(5.0)()

    run(*(Job({"n": n}, [trial(1.0)], dense, dense_key=n // 3) for n in range(6)))
    assert len(built) == 2


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (NotApplicableError("has no dropout"), "has no dropout"),
        (CheckFailedError("row 3"), "gave a wrong result: row 3"),
        (torch.OutOfMemoryError("full"), "ran out of memory"),
        (AssertionError("two\nlines"), "failed: AssertionError: two lines"),
    ],
)
def test_a_failing_peer_is_named_and_fails_nothing(error, reason):
    report = run(Job({}, [trial(1.0, bad=0.1, good=2.0), trial(1.0, bad=error, good=2.0)]))
    assert left_out(report.rows[0]) == {"bad": reason}
    assert report.peers() == ["good"] and not report.failed()


@pytest.mark.parametrize(
    ("error", "status", "fails"),
    [
        (torch.OutOfMemoryError("full"), Status.OUT_OF_MEMORY, False),
        (CheckFailedError("row 3"), Status.WRONG, True),
        (RuntimeError("launch"), Status.ERROR, True),
    ],
)
def test_the_other_rows_outlive_a_failure_of_ours(error, status, fails):
    report = run(*(Job({"n": n}, [trial(outcome)]) for n, outcome in enumerate((1.0, error, 2.0))))
    assert [row["status"] for row in report.rows] == [Status.OK, status, Status.OK]
    assert report.failed() == fails and "ms" not in report.rows[1]


def test_a_run_with_no_measured_row_has_failed():
    assert run(Job({}, [trial(MemoryError())])).failed()

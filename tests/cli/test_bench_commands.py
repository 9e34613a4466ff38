import json
import signal
from pathlib import Path

import pytest

import sparsetile
from sparsetile.bench import runner
from sparsetile.bench.files import Output
from sparsetile.bench.limits import Limits

QUICK = "--repeats 1 --json out.json"


@pytest.fixture
def quick(on_cpu, monkeypatch):
    """A CPU whose limits are taken as given."""
    monkeypatch.setattr(Limits, "_measure_matmul", lambda self, dtype: 1.0)
    monkeypatch.setattr(Limits, "_measure_copy", lambda self: 100.0)


def written():
    return json.loads(Path("out.json").read_text())


def test_the_default_run_shows_and_writes_its_rows(cli, on_cpu):
    pytest.importorskip("openpyxl")
    ended = cli(f"bench block-sparse {QUICK} --xlsx out.xlsx --plot out.png")
    assert ended.status == 0 and "[1/6]" in ended.err
    assert max(map(len, ended.out.splitlines())) <= 120 and "88.2%" in ended.out
    document = written()
    assert [(row["status"], row["backend"]) for row in document["rows"]] == [("ok", "torch")] * 6
    assert all(row["speedup"] == row["dense_ms"] / row["ms"] and row["share_of_limit"] > 0 for row in document["rows"])
    assert document["environment"]["sparsetile"] == sparsetile.__version__ and document["limits"]["copy_gbps"] > 0
    assert Path("out.png").read_bytes()[1:4] == b"PNG" and Path("out.xlsx").read_bytes()[:2] == b"PK"


@pytest.mark.parametrize(
    ("line", "expected", "column"),
    [
        ("block-sparse --sweep --sparsities 0.5", {"through": "drop-in", "timed_calls": 3}, "speedup"),
        ("block-sparse --suite video --block-size 64 --backward", {"block": 64, "pass": "backward"}, "speedup"),
        ("block-sparse --sparsities 0.5 --drop-in --no-causal", {"causal": False}, "drop-in extra share"),
        ("block-sparse --sparsities 0.5 --deterministic", {"pass": "backward"}, "deterministic over ours"),
        ("attention --causal --forward-backward --dropout 0.1", {"dropout": 0.1}, "SDPA over ours"),
        ("attention --causal --batch 2 --heads 6 --kv-heads 3 --head-dim 24", {"batch": 2, "head_dim": 24}, "SDPA ms"),
        ("attention --no-causal --dtype fp16 --precision bf16", {"dtype": "float16", "precision": "bf16"}, "ms"),
        ("decode", {"kv_heads": 2, "backend": "torch"}, "fastest peer over ours"),
    ],
)
def test_options_reach_the_row(cli, quick, line, expected, column):
    ended = cli(f"bench {line} --lengths 300 {QUICK}")
    assert ended.status == 0, ended.out
    (row,) = written()["rows"]
    assert row.items() >= expected.items() and isinstance(row[column], float)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attention --lengths 1,x", "--lengths takes"),
        ("attention --lengths 0", "--lengths takes"),
        ("attention --head-dim 300", "--head-dim takes"),
        ("attention --batch 0", "--batch"),
        ("attention --dtype int8", "--dtype"),
        ("attention --dropout nan", "--dropout must"),
        ("attention --heads 3 --kv-heads 2", "multiple of --kv-heads"),
        ("attention --backward --forward-backward", "choose one"),
        ("attention --peers fa9", "--peers takes"),
        ("attention --json nowhere/out.json", "does not exist"),
        ("block-sparse --sparsities 1", "--sparsities takes"),
        ("block-sparse --block-size 48", "--block-size takes"),
        ("block-sparse --sweep --suite core", "contradicts"),
        ("block-sparse --sweep --block-size 64", "drop-in's blocks are 128"),
        ("block-sparse --suite video --drop-in", "pass --block-size 128"),
        ("block-sparse --drop-in --precision bf16", "takes no --precision"),
        ("decode --backward", "--backward"),
    ],
)
def test_a_bad_option_is_one_line_before_anything_runs(cli, on_cpu, line, message):
    ended = cli(f"bench {line}")
    assert (ended.status, ended.out, ended.err.count("\n")) == (2, "", 1) and message in ended.err


def test_an_existing_file_is_kept_without_overwrite(cli, quick):
    Path("out.json").write_text("mine")
    assert cli(f"bench attention --lengths 32 {QUICK}").status == 2 and Path("out.json").read_text() == "mine"
    assert cli(f"bench attention --lengths 32 {QUICK} --overwrite").status == 0 and written()["rows"]


def test_a_wrong_result_fails_the_command_and_gets_no_time(cli, quick, monkeypatch):
    attention = sparsetile.attention
    monkeypatch.setattr(sparsetile, "attention", lambda *qkv, **keywords: attention(*qkv, **keywords) * 1.01)
    ended = cli(f"bench attention --lengths 64 --causal {QUICK}")
    assert ended.status == 1 and "wrong result" in ended.out and "ms" not in written()["rows"][0]


def test_a_case_beyond_memory_is_reported_and_the_rest_kept(cli, quick):
    ended = cli(f"bench attention --lengths 1073741824,8 --heads 4096 --causal --peers none {QUICK}")
    assert ended.status == 0 and "out of memory" in ended.out
    assert [row["status"] for row in written()["rows"]] == ["out of memory", "ok"]


def signal_in_second_race(monkeypatch, name):
    race, races = runner.race, []

    def counted(*arguments):
        races.append(None)
        if len(races) == 2:
            signal.raise_signal(getattr(signal, name))
        return race(*arguments)

    monkeypatch.setattr(runner, "race", counted)


@pytest.fixture
def usual_signals():
    """As in a terminal, even if the tests run in the background. A signal that the command lets through fails."""
    handlers = {signal.SIGINT: signal.default_int_handler}
    handlers |= dict.fromkeys((signal.SIGTERM, signal.SIGHUP), lambda *_: pytest.fail("the process was killed"))
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in before.items()} == handlers


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
@pytest.mark.parametrize("line", ["softmax", "all --sections softmax"])
def test_a_signal_keeps_the_finished_rows(cli, quick, usual_signals, monkeypatch, line, name, status):
    monkeypatch.setattr("sparsetile.bench.softmax._CPU_SHAPES", [(1, 1, 8, 8)])
    monkeypatch.setattr("sparsetile.bench.chart.render", lambda report, image_format: b"<svg/>")
    signal_in_second_race(monkeypatch, name)
    ended = cli(f"bench {line} {QUICK}")
    assert ended.status == status and "interrupted after 1 of 3" in ended.err and "torch" in ended.out
    report = written() if line == "softmax" else written()["sections"][0]["report"]
    assert report["interrupted"] and len(report["rows"]) == 1


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_waits_for_the_files(cli, quick, usual_signals, monkeypatch, name, status):
    write = Output.write
    monkeypatch.setattr(Output, "write", lambda *a: (signal.raise_signal(getattr(signal, name)), write(*a)))
    assert cli(f"bench attention --lengths 32 {QUICK}").status == status and len(written()["rows"]) == 2


def test_a_hangup_under_nohup_ends_nothing(cli, quick, usual_signals, monkeypatch):
    signal_in_second_race(monkeypatch, "SIGHUP")
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ended = cli(f"bench attention --lengths 32 {QUICK}")
    signal.signal(signal.SIGHUP, before)
    assert ended.status == 0 and len(written()["rows"]) == 2


@pytest.mark.gpu
def test_a_backward_race_on_the_gpu(cli):
    ended = cli(f"bench block-sparse --lengths 512 --heads 2 --sparsities 0.5 --backward --peers fa2 {QUICK}")
    assert ended.status == 0, ended.out
    (row,) = written()["rows"]
    assert row["backend"] != "torch" and row["host_us"] > 0 and row["speedup"] > 0
    assert not [key for key in row if key.endswith("left out")]

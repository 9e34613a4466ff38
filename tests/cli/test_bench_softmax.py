import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import sparsetile

SMALL = "bench softmax --shapes 2x2x8x64 --repeats 1"
pytestmark = pytest.mark.usefixtures("unmeasured_limits")


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_every_kind_is_checked_and_timed(cli, on_cpu, dtype):
    kinds = "padding,additive,causal,unmasked,backward"
    ended = cli(f"{SMALL} --kinds {kinds} --odd --dtype {dtype} --peers eager,quack --json out.json")
    assert ended.status == 0, ended
    assert "GB/s" in ended.out and "Absent: quack needs a CUDA GPU" in ended.out
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert [(row["kind"], row["keys"]) for row in rows] == [(k, keys) for k in kinds.split(",") for keys in (64, 63)]
    assert all(row["backend"] == "torch" and row["ms"] > 0 and row["eager ms"] > 0 for row in rows)


def test_bytes_count_what_must_move(cli, on_cpu):
    assert cli("bench softmax --shapes 1X1X6X3 --repeats 1 --peers none --json out.json").status == 0
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert [round(row["gbps"] * row["ms"] * 1e6) for row in rows] == [72, 36 + 12, 108]


@pytest.mark.parametrize(("name", "kind"), [("softmax", "padding"), ("softmax_backward", "backward")])
@pytest.mark.parametrize("factor", [1.5, torch.nan])
def test_one_wrong_row_fails_the_command(cli, on_cpu, monkeypatch, name, kind, factor):
    right = getattr(sparsetile, name)

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        result[1, 0, 3] *= factor
        return result

    monkeypatch.setattr(sparsetile, name, wrong)
    ended = cli(f"{SMALL} --kinds {kind}")
    assert ended.status == 1 and "wrong result" in ended.out


@pytest.mark.parametrize("option", ["--shapes 2x3", "--shapes 1x1x0x4", "--shapes big", "--kinds odd", "--peers fa4"])
def test_bad_options_are_named(cli, on_cpu, option):
    ended = cli(f"bench softmax {option}")
    assert ended.status == 2 and f"{option.split()[0]} takes" in ended.err


def test_quack_is_not_asked_for_a_width_that_it_lacks(cli, on_cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "quack.softmax", SimpleNamespace(softmax_fwd=lambda rows: rows.softmax(-1)))
    monkeypatch.setattr("sparsetile.bench.softmax._why_no_quack", lambda device: None)
    ended = cli(f"{SMALL} --kinds unmasked --odd --peers quack")
    assert ended.status == 0 and "quack unmasked / ours" in ended.out
    assert "Left out of 1 case: quack unmasked has no kernel for rows" in ended.out


@pytest.mark.gpu
def test_runs_on_the_gpu(cli):
    assert cli(f"{SMALL} --peers eager --json out.json").status == 0
    assert all(
        row["backend"] != "torch" and row["eager ms"] for row in json.loads(Path("out.json").read_text())["rows"]
    )

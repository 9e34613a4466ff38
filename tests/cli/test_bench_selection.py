import json
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.runtime import compiler

SMALL = "bench select-blocks --lengths 500 --heads 2 --kv-heads 1 --block-size 32 --repeats 1"
pytestmark = pytest.mark.usefixtures("unmeasured_limits")


@pytest.mark.parametrize("options", ["", "--no-causal --top-k 3 --dtype bf16", "--top-k 9 --top-p 0.7"])
def test_each_estimator_is_a_share_of_one_dense_time(cli, on_cpu, options):
    ended = cli(f"{SMALL} --strides 8,16 {options} --json out.json")
    assert ended.status == 0, ended
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert [(r["method"], r["stride"]) for r in rows] == [("pooled", None), ("antidiagonal", 8), ("antidiagonal", 16)]
    assert len({row["dense_ms"] for row in rows}) == 1
    for row in rows:
        assert row["share_of_dense"] == row["ms"] / row["dense_ms"] and f"{row['share_of_dense']:.2%}" in ended.out
    assert rows[2]["tflops"] * rows[2]["ms"] == pytest.approx(rows[2]["dense_tflops"] * rows[2]["dense_ms"] / 32)


def test_the_chart_shows_the_shares(cli, on_cpu):
    pytest.importorskip("matplotlib")
    assert cli(f"{SMALL} --plot out.svg").status == 0
    assert "Share of dense attention" in Path("out.svg").read_text()


@pytest.mark.parametrize("change", [{"top_p": 0.7}, {"top_p": 1.0}, {"scale": -0.125}, {"causal": False}], ids=str)
def test_a_wrong_mask_fails_the_command(cli, on_cpu, monkeypatch, change):
    right = sparsetile.select_blocks
    monkeypatch.setattr(sparsetile, "select_blocks", lambda q, k, **options: right(q, k, **options | change))
    ended = cli(SMALL)
    assert ended.status == 1 and ended.out.count("wrong result") == 2


@pytest.mark.parametrize("option", ["--methods mean", "--strides 4", "--top-p 0", "--block-size 48", "--peers quack"])
def test_bad_options_are_named(cli, on_cpu, option):
    ended = cli(f"bench select-blocks {option}")
    assert ended.status == 2 and f"{option.split()[0]} takes" in ended.err


@pytest.mark.gpu
def test_runs_on_the_gpu(cli):
    assert cli("bench select-blocks --lengths 8192 --repeats 1 --peers none --json out.json").status == 0
    backends = {row["method"]: row["backend"] for row in json.loads(Path("out.json").read_text())["rows"]}
    hopper = torch.cuda.get_device_capability() == (9, 0) and not compiler.unavailable()
    assert backends == {"pooled": "portable", "antidiagonal": "hopper" if hopper else "portable"}

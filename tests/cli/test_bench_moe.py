import json
import sys
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.bench.limits import Limits

SMOOTHQUANT = "bench moe-smoothquant --tokens 40 --hidden 313 --json out.json"
LAYER = "bench moe --tokens 3,40 --hidden 256 --intermediate 128 --experts 4 --topk 2 --repeats 1 --json out.json"


@pytest.fixture(autouse=True)
def _given_limits(monkeypatch):
    monkeypatch.setattr(Limits, "_measure_matmul", lambda self, dtype: 1.0)
    monkeypatch.setattr(Limits, "_measure_copy", lambda self: 100.0)


def rows():
    return json.loads(Path("out.json").read_text())["rows"]


def test_smoothquant_prints_and_writes_its_parameters_time_and_verdict(cli, on_cpu):
    ended = cli(SMOOTHQUANT)
    (row,) = rows()
    expected = {"tokens": 40, "hidden": 313, "experts": 32, "topk": 5, "stride": 313, "input": "float16"}
    expected |= {"output": "int8", "validate": True, "warmup": 5, "repeats": 20, "timed_calls": 20, "verdict": "passed"}
    assert ended.status == 0 and row.items() >= expected.items() and row["eager ms"] > 0
    assert row["gbps"] * row["us"] * 1e3 == pytest.approx(2 * 40 * 313 + 4 * 5 * 313 + 4 * 5 * 40 + 5 * 40 * 313)
    assert f"sparsetile's smoothquant (torch back end): {row['us']:.1f} us, {row['gbps']:.1f} GB/s, " in ended.out


@pytest.mark.parametrize("command", ["moe-smoothquant", "moe"])
def test_a_cpu_runs_small_cases_and_says_that_it_is_a_fallback(cli, on_cpu, command):
    ended = cli(f"bench {command} --repeats 1 --json out.json")
    assert ended.status == 0 and "The CPU is only a fallback" in ended.out
    assert all(row["tokens"] * row["hidden"] < 2**17 for row in rows())


def test_smoothquant_takes_strides_and_types_on_the_best_device(cli):
    ended = cli(f"{SMOOTHQUANT} --stride 1000 --input-dtype fp32 --output-dtype fp8 --repeats 1 --peers none")
    expected = {"stride": 1000, "input": "float32", "output": "float8_e4m3fn", "verdict": "passed"}
    assert ended.status == 0 and rows()[0].items() >= expected.items()


def spoil(monkeypatch, damage):
    right = sparsetile.moe_smoothquant

    def wrong(*arguments, **keywords):
        q, scales = right(*arguments, **keywords)
        damage(q.view(torch.int8), scales)
        return q, scales

    monkeypatch.setattr(sparsetile, "moe_smoothquant", wrong)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("damage", "detail"),
    [
        (lambda q, scales: scales[-1].mul_(1.0001), "a scale among tokens 0 to 39 is off"),
        (lambda q, scales: scales[0].fill_(torch.nan), "a scale among"),
        (lambda q, scales: q[-1, -1].bitwise_xor_(2), "off by 2 steps"),
        (lambda q, scales: q[0].bitwise_xor_(1), "of the values are equal, below 99.9%"),
    ],
)
def test_a_wrong_smoothquant_fails_the_command(cli, on_cpu, monkeypatch, kind, damage, detail):
    spoil(monkeypatch, damage)
    ended = cli(f"{SMOOTHQUANT} --output-dtype {kind}")
    assert ended.status == 1 and "validation: failed" in ended.out
    assert rows()[0]["verdict"] == "failed" and detail in rows()[0]["detail"]


def test_without_validation_nothing_is_said_to_pass(cli, on_cpu, monkeypatch):
    spoil(monkeypatch, lambda q, scales: q.zero_())
    ended = cli(f"{SMOOTHQUANT} --no-validate --repeats 1")
    assert ended.status == 0 and rows()[0]["verdict"] == "not checked" and "passed" not in ended.out


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_the_layer_races_bf16(cli, kind):
    ended = cli(f"{LAYER} --dtype {kind} --peers eager")
    assert ended.status == 0 and [(row["tokens"], row["status"]) for row in rows()] == [(3, "ok"), (40, "ok")]
    assert all(row["bf16 eager over ours"] == row["bf16 eager ms"] / row["ms"] for row in rows())


def test_skew_sends_the_tokens_to_the_first_experts(cli, on_cpu, monkeypatch):
    right, seen = sparsetile.QuantizedExperts.forward, []
    monkeypatch.setattr(sparsetile.QuantizedExperts, "forward", lambda *given: seen.append(given[2]) or right(*given))
    assert cli(f"{LAYER} --skew 30 --peers none").status == 0 and {row["skew"] for row in rows()} == {30}
    assert torch.cat(seen).unique().tolist() == [0, 1]


def test_deepgemm_is_left_out_with_the_reason(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    assert cli(f"{LAYER} --peers deepgemm").status == 0
    assert all("is not installed" in row["DeepGEMM's GEMMs alone left out"] for row in rows())


@pytest.mark.gpu
def test_the_layer_races_deepgemm(cli):
    pytest.importorskip("deep_gemm")
    assert cli(f"{LAYER} --peers deepgemm").status == 0
    assert all(row["DeepGEMM's GEMMs alone ms"] > 0 for row in rows())


def test_a_layer_with_one_wrong_token_fails_the_command(cli, on_cpu, monkeypatch):
    right = sparsetile.QuantizedExperts.forward
    monkeypatch.setattr(
        sparsetile.QuantizedExperts, "forward", lambda *arguments: right(*arguments).index_fill(0, torch.tensor(2), 0)
    )
    assert cli(LAYER).status == 1 and all("token 2 is off" in row["detail"] for row in rows())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("moe-smoothquant --hidden 4096 --stride 4095", "--stride must be at least the hidden size 4096"),
        ("moe-smoothquant --experts 4", "--topk 5 needs at least as many experts"),
        ("moe-smoothquant --tokens 0", "--tokens"),
        ("moe-smoothquant --output-dtype int4", "'int8', 'fp8'"),
        ("moe --topk 33", "--topk 33 needs at least as many experts"),
        ("moe --tokens 16,x", "--tokens takes integers"),
        ("moe --peers cudnn", "--peers takes none, or any of compiled, eager, deepgemm"),
        ("moe --skew -1", "--skew"),
    ],
)
def test_bad_options_are_named(cli, line, message):
    ended = cli(f"bench {line}")
    assert ended.status == 2 and message in ended.err

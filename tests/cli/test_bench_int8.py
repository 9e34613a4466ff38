"""`--precision int8`: the peers here are stand-ins, with errors that are known."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import sparsetile
from sparsetile.bench import text
from sparsetile.bench.attention import peers, peers8
from sparsetile.bench.attention.cases import Case, Scaled, Workspace, build_cases
from sparsetile.bench.results import Report

QUICK = "--precision int8 --lengths 200 --repeats 1 --json int8.json"
CPU, CUDA = torch.device("cpu"), torch.device("cuda")

pytestmark = pytest.mark.usefixtures("unmeasured_limits")


def written():
    return json.loads(Path("int8.json").read_text())


def racing(monkeypatch, **builds):
    found = [peers.Peer(name, build, dense=True, sparse=False) for name, build in builds.items()]
    monkeypatch.setattr(peers8, "find_peers", lambda *_: (found, {}))


def off_by(share):
    return lambda problem: lambda *qkv: Scaled(peers.sdpa(None, problem)(*qkv) / 4, torch.tensor(4 + 4 * share))


def test_the_dense_cases_hold_32768_tokens():
    cases = build_cases("dense-int8", CUDA, head_dims=[128])
    assert [(c.length, c.causal) for c in cases] == [(n, c) for n in (4096, 16384, 32768) for c in (False, True)]
    assert {(c.batch * c.length, c.heads) for c in cases} == {(32768, 16)}


def test_hard_inputs_are_not_shared_with_normal_ones():
    workspace = Workspace(CPU)
    (_, k, v, _), outliers, offset = (
        workspace.problem(Case(1, 8, 1, 16, torch.float32, inputs=name)).tensors
        for name in ("normal", "outlier-keys", "offset-values")
    )
    assert torch.equal(outliers.k, torch.cat((k[..., :4] * 4, k[..., 4:8] + 20, k[..., 8:]), -1))
    assert torch.equal(outliers.v, v) and torch.equal(offset.v, v + 1) and torch.equal(offset.k, k)


def test_each_error_stands_beside_its_time_and_a_failing_peer_loses_nothing_else(cli, on_cpu, monkeypatch):
    racing(monkeypatch, Near=off_by(0.07), Far=off_by(0.6), Broken=lambda problem: 1 / 0)
    ended = cli(f"bench attention --causal {QUICK}")
    (row,) = written()["rows"]
    assert ended.status == 0 and row["Near error"] == pytest.approx(0.07, abs=1e-4) and row["Near ms"] > 0
    assert 0 < row["16-bit error"] < 0.01 < row["error"] < 0.045 and row["16-bit over ours"] > 0
    assert row["Far left out"] == "gave a wrong result: its error is 60%" and "ZeroDivision" in row["Broken left out"]
    assert "7.00%" in ended.out and f"{row['error']:.2%}" in ended.out and "16-bit / ours" in ended.out
    slow = Report.from_document(written() | {"rows": [row | {"16-bit over ours": 0.5}]})
    assert text.losses(slow)[-1].endswith("0.50 of the speed of 16-bit attention")

    runpy.run_path(str(Path(__file__).parents[2] / "docs" / "figures.py"))["main"](["int8.json", "--docs", "."])
    page = Path("results.md").read_text()
    assert "| 7.00% |" in page and "| sparsetile in 16 bits |" in page and Path("images/int8.png").exists()


@pytest.mark.parametrize("inputs", ["outlier-keys", "offset-values"])
def test_on_hard_inputs_a_large_error_is_reported(cli, on_cpu, monkeypatch, inputs):
    racing(monkeypatch, Far=off_by(0.6), Lost=off_by(torch.nan))
    assert cli(f"bench attention --no-causal --inputs {inputs} {QUICK}").status == 0
    (row,) = written()["rows"]
    assert row["inputs"] == inputs and row["error"] < 0.045 and row["Far error"] == pytest.approx(0.6, abs=1e-4)
    assert "wrong result" in row["Lost left out"]


@pytest.mark.parametrize(("precision", "factor"), [("int8", 1.4), ("bf16", 1.1)])
def test_each_of_our_calls_is_checked_for_its_own_precision(cli, on_cpu, monkeypatch, precision, factor):
    attention = sparsetile.attention

    def spoiled(*qkv, **options):
        return attention(*qkv, **options) * (factor if options["precision"] == precision else 1)

    monkeypatch.setattr(sparsetile, "attention", spoiled)
    assert cli(f"bench block-sparse --sparsities 0.5 {QUICK}").status == 1
    assert written()["rows"][0]["status"] == "wrong result"


def test_flash_attention_3_gets_fp8_tensors_and_their_scales(cli, on_cpu, monkeypatch):
    def flash_attn_func(*qkv, causal, **descales):
        assert {x.dtype for x in qkv} == {torch.float8_e4m3fn}
        restored = (x.float() * descales[f"{n}_descale"][:, None, :, None] for n, x in zip("qkv", qkv, strict=True))
        return sparsetile.attention(*restored, causal=causal)

    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace(flash_attn_func=flash_attn_func))
    monkeypatch.setattr(peers8, "_quantizer", lambda: peers8._flat_to_fp8)
    racing(monkeypatch, FA3=peers8.flash_attention_3)
    assert cli(f"bench attention --causal {QUICK}").status == 0
    assert 0.02 < written()["rows"][0]["FA3 error"] < 0.07


@pytest.mark.parametrize(
    ("family", "module", "function"),
    [("sage", "sageattention", "sageattn"), ("fa3", "flash_attn_interface", "flash_attn_func")],
)
def test_our_own_drop_in_is_no_peer(monkeypatch, family, module, function):
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{function: sparsetile.attention}))
    present, absent = peers8.find_peers([family], CUDA)
    assert not present and "own drop-in" in str(absent)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{function: lambda: None}))
    present, absent = peers8.find_peers([family], CUDA)
    assert len(present) == 1 and not absent


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attention --precision int8 --backward", "no backward pass"),
        ("block-sparse --precision int8 --dropout 0.1", "dropout"),
        ("decode --precision int8", "decoding"),
        ("attention --precision int8 --peers fa4", "any of cudnn, fa3, sage"),
        ("attention --inputs outlier-keys", "pass --precision int8"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(cli, on_cpu, line, message):
    ended = cli(f"bench {line}")
    assert (ended.status, ended.out) == (2, "") and message in ended.err


@pytest.mark.gpu
def test_cudnns_fp8_kernels_race_on_the_gpu(cli):
    pytest.importorskip("cudnn.block_sparse_attention.api")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    ended = cli(f"bench block-sparse --suite video --block-size 128 --peers cudnn {QUICK} --lengths 1024")
    (row,) = written()["rows"]
    assert ended.status == 0 and not [key for key in row if key.endswith("left out")], ended.out
    assert row["error"] < 0.045 and row["cuDNN sparse fp8 error"] < 0.1

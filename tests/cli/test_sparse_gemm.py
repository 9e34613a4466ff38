import json
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.bench.limits import Limits
from sparsetile.bench.sparse_gemm import Case, verdict
from sparsetile.bench.tuning import pick_winner


def test_every_type_and_layout_is_checked_and_timed(cli, on_cpu):
    options = "--dtype bf16,int8,fp8 --layout linear,row-major,column-major --repeats 1 --json out.json"
    ended = cli(f"bench sparse-gemm --sizes 70x9x100 {options}")
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert ended.status == 0 and len(rows) == 9 and all(row["dense PyTorch ms"] > 0 for row in rows)
    assert ended.out.count("expect no gain from sparsity") == 9 and "cuSPARSELt needs a CUDA GPU" in ended.out


def test_one_wrong_value_fails_the_command(cli, on_cpu, monkeypatch):
    def spoiled(*arguments, **options):
        out = right(*arguments, **options)
        out[2, 5] += 1
        return out

    right = sparsetile.sparse_linear
    monkeypatch.setattr(sparsetile, "sparse_linear", spoiled)
    ended = cli("bench sparse-gemm --sizes 8x4x16")
    assert ended.status == 1 and "row 5, token 2" in ended.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench sparse-gemm --sizes 8x8", "ROWSxTOKENSxK"),
        ("bench sparse-gemm --sizes 8x0x8", "ROWSxTOKENSxK"),
        ("bench sparse-gemm --dtype fp32", "fp16, bf16, int8, fp8"),
        ("bench sparse-gemm --layout nt", "row-major"),
        ("bench sparse-gemm --peers flex", "dense, cusparselt"),
        ("tune --sizes 8x8x8", "needs a CUDA GPU"),
    ],
)
def test_refusals(cli, on_cpu, line, message):
    ended = cli(line)
    assert ended.status == 2 and message in ended.err


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((8192, 8192, 8192), "arithmetic, so expect at most 2.00x"),
        ((14336, 16, 4096), "memory, so expect at most 1.77x"),
        ((256, 16, 256), "the launch, so expect no gain"),
    ],
)
def test_the_verdict_names_the_bound_and_admits_a_loss(size, expected):
    case, limits = Case(size, torch.float16, "linear"), Limits(torch.device("cuda"), 3000.0, {"float16": 750.0})
    row = {"backend": "hopper", "dense cuBLAS over ours": 0.5}
    row |= {"cuSPARSELt default ms": 0.1, "cuSPARSELt default host_us": 400.0}
    assert verdict(case, row, limits).endswith(f"bound by {expected}; got 0.50x, dense wins; eager cuSPARSELt 400 us")


def test_only_a_clear_lead_unseats_the_default():
    assert pick_winner({"default": 1.0, "other": 0.995}, "default") == "default"
    assert pick_winner({"default": 1.0, "other": 0.9}, "default") == "other"


@pytest.mark.gpu
def test_tune_keeps_one_winner(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(tmp_path / "cache"))
    ended = cli("tune --sizes 512x16x1024")
    assert ended.status == 0 and ended.out.count(" kept") == 1 == len(list(tmp_path.glob("cache/tuned-*")))
    assert cli("bench sparse-gemm --sizes 512x16x1024 --repeats 2").status == 0

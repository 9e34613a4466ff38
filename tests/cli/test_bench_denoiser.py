"""`sparsetile bench model --random-weights`, on tiny diffusion transformers."""

import json
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.bench.model import denoisers
from sparsetile.integrations.diffusers.models import ADAPTERS
from tests.integrations.diffusers.tiny import FAMILIES, HEADS, build, diffusers

TIMED = "bench model pipeline --random-weights --repeats 1 --json out.json"
WAN = {"_class_name": "WanTransformer3DModel", **HEADS, "ffn_dim": 8, "text_dim": 8, "num_layers": 3, "stale": 1}


@pytest.fixture
def pipeline(cli, on_cpu):
    Path("pipeline/transformer").mkdir(parents=True)
    index = {"_class_name": "WanPipeline", "transformer": ["diffusers", WAN["_class_name"]]}
    Path("pipeline/model_index.json").write_text(json.dumps(index))
    Path("pipeline/transformer/config.json").write_text(json.dumps(WAN), "utf-8-sig")


def rows():
    return {row["attention"]: row for row in json.loads(Path("out.json").read_text())["rows"]}


def test_every_attention_is_timed_and_the_weights_are_called_random(cli, pipeline):
    ended = cli(f"{TIMED} --layers 1 --size 5x256x256 --density 0.3")
    assert ended.status == 0 and "The weights are random" in ended.out and "prefill" not in ended.out
    assert "ignores them too: stale." in ended.out
    found = rows()
    assert list(found)[:5] == ["default", "exact", "8 bits", "antidiagonal", "antidiagonal, 8 bits"]
    assert [row["density"] for row in found.values()] == [1, 1, 1, 0.5, 0.5, 0.5, 0.5]
    assert [row["backend"] for row in found.values()] == ["diffusers"] + ["torch"] * 6
    assert {(row["weights"], row["layers"], row["tokens"]) for row in found.values()} == {("random", 1, 512)}
    assert found["pooled, 8 bits"]["speedup"] == found["default"]["ms"] / found["pooled, 8 bits"]["ms"]


def test_a_wrong_result_fails_and_has_no_time(cli, pipeline, monkeypatch):
    monkeypatch.setattr(sparsetile, "attention", lambda q, k, v, **options: q)
    assert cli(f"{TIMED} --layers 1 --size 1x64x64").status == 1
    assert [rows()[name]["status"] for name in ("default", "exact", "8 bits")] == ["ok"] + ["wrong result"] * 2
    assert "ms" not in rows()["exact"]


@pytest.mark.parametrize("kind", [*FAMILIES, "vace", "hunyuan i2v", "cogvideox 1.5"])
def test_each_family_runs_on_the_tokens_that_are_reported(kind, device):
    given = build(kind).model
    config = denoisers.first_layers(type(given), dict(given.config), 1)
    model = denoisers.random_denoiser(type(given), config, torch.bfloat16, device)
    grid = denoisers.grid_of(model, (9 if denoisers.FAMILIES[type(model).__name__].is_video else 1, 64, 96))
    frames, rows, columns = {"ltx": (2, 2, 3), "cogvideox 1.5": (2, 4, 6)}.get(kind, (3, 4, 6))
    assert grid == (1 if kind in ("flux", "qwen") else frames, rows, columns)
    model.proj_out.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1]))
    lengths = []
    assert model(**denoisers.random_inputs(model, grid, torch.bfloat16, device)).sample.isfinite().all()
    assert lengths == [grid[0] * rows * columns]
    assert set(denoisers.FAMILIES) == {name for adapter in ADAPTERS for name in adapter.models}


def test_the_dtypes_are_those_of_a_loaded_model(tmp_path):
    given = build("wan").model
    given.save_pretrained(tmp_path)
    loaded = diffusers.WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    config = denoisers.first_layers(type(given), dict(given.config), None)
    made = denoisers.random_denoiser(type(given), config, torch.bfloat16, torch.device("cpu"))
    dtypes = [{name: x.dtype for name, x in (*m.named_parameters(), *m.named_buffers())} for m in (made, loaded)]
    assert dtypes[0] == dtypes[1] and torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("entries", "flags", "cause"),
    [
        ({}, "--size 480x832", "--size takes FRAMESxHEIGHTxWIDTH"),
        ({}, "--size 1x16x16,1x32x32", "--size takes one"),
        ({}, "--size 5x100x64", "multiples of 16"),
        ({}, "--length 2048", "takes --size"),
        ({}, "--layers 4", "the model has 3"),
        ({"ffn_dim": "wide"}, "", "cannot build pipeline"),
        ({"_class_name": "AutoencoderKL"}, "", "is diffusers' AutoencoderKL"),
        (None, "", "config.json cannot be read"),
    ],
)
def test_bad_input_is_named(cli, pipeline, entries, flags, cause):
    file = Path("pipeline/transformer/config.json")
    file.unlink() if entries is None else file.write_text(json.dumps(WAN | entries))
    ended = cli(f"{TIMED} {flags}")
    assert ended.status == 2 and ended.err.count("\n") == 1 and cause in ended.err

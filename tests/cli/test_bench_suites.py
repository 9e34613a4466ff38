"""The benchmarks of what real models need: masks, wide heads, bias, long masks and whole layers."""

import json
import runpy
from pathlib import Path

import pytest

import sparsetile
from sparsetile.bench.attention import peers
from sparsetile.cli import bench_all

QUICK = "--repeats 1 --json out.json"
LONG = "long-masks --lengths 256 --batch 40 --block-size 16 --heads 2 --head-dim 8"

pytestmark = pytest.mark.usefixtures("unmeasured_limits")


def written():
    return json.loads(Path("out.json").read_text())


@pytest.mark.parametrize("passes", ["", "--backward"])
@pytest.mark.parametrize(
    ("line", "key", "values", "peer"),
    [
        ("masks --lengths 300", "mask", ["prefix", "documents", "frames", "neighbourhood"], "SDPA"),
        ("wide-heads --lengths 70", "value_dim", [256, 256, 128, 128], "SDPA"),
        ("bias --lengths 150 --batch 2", "bias", ["float", "padding"], "SDPA"),
        (LONG, "tokens", [10240], "batched"),
    ],
)
def test_every_case_is_checked_and_raced(cli, on_cpu, line, key, values, peer, passes):
    ended = cli(f"bench {line} {passes} {QUICK}")
    assert ended.status == 0 and "fastest peer / ours: geometric mean" in ended.out, ended
    assert [(row[key], row["fastest_peer"]) for row in written()["rows"]] == [(value, peer) for value in values]


@pytest.mark.parametrize(
    ("line", "option"), [("masks --lengths 300", "block_mask"), ("bias --lengths 150", "bias"), (LONG, "block_mask")]
)
def test_an_ignored_mask_or_bias_gets_no_time(cli, on_cpu, monkeypatch, line, option):
    right = sparsetile.attention
    monkeypatch.setattr(sparsetile, "attention", lambda *qkv, **options: right(*qkv, **options | {option: None}))
    assert cli(f"bench {line} {QUICK}").status == 1
    assert {row["status"] for row in written()["rows"]} == {"wrong result"}


def test_only_the_building_column_builds_a_mask_in_its_calls(cli, on_cpu, monkeypatch):
    right, built = sparsetile.BlockMask.from_ranges, []
    monkeypatch.setattr(sparsetile.BlockMask, "from_ranges", lambda *ranges: built.append(None) or right(*ranges))
    ended = cli("bench masks --masks frames,neighbourhood --lengths 200 --repeats 3 --json out.json")
    frames, neighbourhood = written()["rows"]
    assert frames["building adds"] == pytest.approx(frames["building ms"] / frames["ms"] - 1)
    assert f"{frames['building adds']:.1%}" in ended.out and "building adds" not in neighbourhood
    assert 1 + 1 + 3 <= len(built) <= 1 + 2 + 3  # Ours, the check, perhaps an untimed call, and the timed ones.


def test_a_long_mask_runs_as_one_sequence_and_as_a_batch(cli, on_cpu, monkeypatch):
    right, masks = sparsetile.attention, {}

    def record(q, k, v, **options):
        masks[q.shape[:2]] = options["block_mask"].to_dense()
        return right(q, k, v, **options)

    monkeypatch.setattr(sparsetile, "attention", record)
    ended = cli(f"bench {LONG} {QUICK}")
    joined, batch = masks[1, 10240][0], masks[40, 256]
    assert joined.unflatten(2, (40, 16)).unflatten(1, (40, 16)).diagonal(0, 1, 3).permute(3, 0, 1, 2).equal(batch)
    assert joined.sum() == batch.sum() and batch.sum(-1).flatten(0, 1).tolist() == [[*range(1, 9), *[8] * 8]] * 80
    assert written()["rows"][0]["mask_bytes"] == 2 * 640 * 8 * 4 and "40,960" in ended.out


def test_a_peer_that_fails_is_named_and_the_rows_are_kept(cli, on_cpu, monkeypatch):
    monkeypatch.setattr(peers, "sdpa", lambda *_: 1 / 0)
    ended = cli(f"bench masks --lengths 100 --masks prefix,frames --peers sdpa,flex-fa4 {QUICK}")
    assert ended.status == 0 and "Left out of 2 cases: SDPA failed" in ended.out and "Absent: flex-fa4" in ended.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("masks --masks window", "--masks takes any of prefix"),
        ("masks --peers fa4", "any of flex-triton, flex-fa4, sdpa"),
        ("bias --biases alibi", "--biases takes"),
        ("long-masks --lengths 1000", "multiple of --block-size"),
        ("layers --cases llama", "--cases takes"),
    ],
)
def test_a_bad_option_is_one_line_before_anything_runs(cli, on_cpu, line, message):
    ended = cli(f"bench {line}")
    assert (ended.status, ended.out, ended.err.count("\n")) == (2, "", 1) and message in ended.err


def test_whole_layers_race_the_default_attention(cli, on_cpu):
    pytest.importorskip("transformers")
    ended = cli(f"bench layers --lengths 64 {QUICK}")
    assert ended.status == 0, ended
    rows = written()["rows"]
    assert [(row["model"], row["pass"]) for row in rows] == [
        ("Gemma-7B", "prefill"),
        ("Gemma-7B", "training step"),
        ("DeepSeek-V3", "prefill"),
    ]
    assert {(row["backend"], row["fastest_peer"]) for row in rows} == {("torch", "default attention")}


def test_a_layer_whose_attention_has_wrong_gradients_gets_no_time(cli, on_cpu, monkeypatch):
    functions = pytest.importorskip("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS

    def wrong(module, q, k, v, mask, **options):
        return functions["sdpa"](module, q, 2 * k - k.detach(), v, None, **options)

    monkeypatch.setattr(functions, "_local_mapping", {"sparsetile": wrong})
    assert cli(f"bench layers --cases gemma-prefill,gemma-training --lengths 64 {QUICK}").status == 1
    assert [row["status"] for row in written()["rows"]] == ["ok", "wrong result"]


def test_without_transformers_layers_are_refused_or_left_out(cli, on_cpu, monkeypatch, capsys):
    for module in ("bench", "bench_all"):
        monkeypatch.setattr(f"sparsetile.cli.{module}.find_spec", lambda name: None)
    refused = cli("bench layers")
    assert refused.status == 2 and "pip install transformers" in refused.err
    assert set(bench_all.RECIPES) - set(bench_all._default_names()) == {"layers", "sweep"}
    assert "layers is left out" in capsys.readouterr().err


def test_the_docs_get_each_sections_summary_and_columns(cli, on_cpu):
    for line in ("masks --lengths 200", LONG):
        assert cli(f"bench {line} --repeats 1 --json {line.split()[0]}.json").status == 0
    main = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "figures.py"))["main"]
    main(["masks.json", "long-masks.json", "--docs", "docs"])
    page = Path("docs/results.md").read_text()
    assert "| Masks that cut through blocks, forward | SDPA | 4 |" in page and "| building adds |" in page
    assert "| A long mask as one sequence, forward | batched | 1 |" in page and "| mask bytes |" in page
    assert {path.name for path in Path("docs/images").iterdir()} == {"masks.png", "long-masks.png"}


@pytest.mark.gpu
def test_a_bias_races_cudnn_on_the_gpu(cli):
    ended = cli(f"bench bias --lengths 256 --heads 2 {QUICK}")
    assert ended.status == 0 and all(row["backend"] != "torch" for row in written()["rows"]), ended

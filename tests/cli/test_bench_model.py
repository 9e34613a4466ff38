"""`sparsetile bench model`, on a tiny local model."""

import json
import random
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.bench.chart import chart
from sparsetile.bench.results import Report

transformers = pytest.importorskip("transformers")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from sparsetile.bench.model import prompts, quality  # noqa: E402
from sparsetile.integrations.transformers import sparse_prefill  # noqa: E402
from tests.integrations.transformers.models import VOCABULARY, tiny  # noqa: E402

WORDS = [f"w{number}" for number in range(VOCABULARY)]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
SCORED = "bench model tiny --text text.txt --length 1024 --prompts 1 --samples 2 --repeats 1"
TIMED = "bench model tiny/config.json --random-weights --length 1024 --repeats 1"


def words(count):
    return " ".join(random.Random(0).choices(WORDS, k=count))


def rows():
    return {row["attention"]: row for row in json.loads(Path("out.json").read_text())["rows"]}


@pytest.fixture
def tokenizer():
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.fixture
def model(cli, on_cpu, tokenizer, capsys):
    torch.manual_seed(0)
    model = tiny("llama", "cpu", torch.bfloat16, **SMALL)
    model.save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    Path("text.txt").write_text(words(3500))
    capsys.readouterr()
    return model


def test_every_attention_is_timed_and_scored_and_the_settings_are_saved(cli, model):
    ended = cli(f"{SCORED} --density 0.9 --save settings.json --json out.json")
    assert ended.status == 0 and "say nothing of the GPU" in ended.out and "settings='settings.json'" in ended.out
    found = rows()
    assert list(found) == ["default", "exact", "8 bits", "sparse", "calibrated", "calibrated, 8 bits"]
    default, exact, int8, _, calibrated, both = found.values()
    assert (default["backend"], exact["backend"], exact["density"]) == ("sdpa", "torch", 1)
    assert 0 == default["divergence"] <= exact["divergence"] < int8["divergence"]
    assert both["density"] == calibrated["density"] < 0.95 and both["divergence"] != calibrated["divergence"]
    assert exact["speedup"] == default["ms"] / exact["ms"]
    with sparse_prefill(model, settings="settings.json") as prefill:
        quality.prefill(model, torch.randint(VOCABULARY, (1024,)))
    assert prefill.density < 0.95

    pytest.importorskip("matplotlib")
    document = json.loads(Path("out.json").read_text())
    (axes,) = chart(Report.from_document(document)).axes
    drawn = [[bar.get_width() for bar in part.patches] for part in axes.child_axes]
    assert drawn == [[row[key] for row in found.values()] for key in ("ms", "density", "divergence", "passkeys")]
    assert document["format_version"] == 1


def test_random_weights_are_only_timed_and_say_so(cli, model):
    tiny("qwen3", "cpu", **SMALL | {"num_hidden_layers": 3}).config.save_pretrained("tiny")
    ended = cli(f"{TIMED} --layers 1 --density 0.5 --json out.json")
    assert ended.status == 0 and "The weights are random" in ended.out and "divergence" not in ended.out
    assert [row["density"] for row in rows().values()] == [1, 1, 1, 21 / 36, 21 / 36]
    assert {(row["weights"], row["layers"]) for row in rows().values()} == {("random", 1)}


def test_a_wrong_result_fails_and_has_no_time(cli, model, monkeypatch):
    monkeypatch.setattr(sparsetile, "attention", lambda q, k, v, **options: q)
    assert cli(f"{TIMED} --json out.json").status == 1
    assert rows()["exact"]["status"] == "wrong result" and "ms" not in rows()["exact"]


def test_a_failed_calibration_keeps_the_other_rows(cli, model):
    tiny("mistral", "cpu", torch.bfloat16, **SMALL).save_pretrained("tiny")
    ended = cli(f"{SCORED} --save settings.json --json out.json")
    assert ended.status == 1 and "settings.json was not written" in ended.err
    assert [row["status"] for row in rows().values()] == ["ok"] * 4 + ["error"] * 2
    assert "no layer was sparse, because the layer has a sliding window" in ended.out


def test_a_density_that_cannot_be_reached_ends_the_run(cli, model):
    ended = cli(f"{SCORED} --density 0.01")
    assert (ended.status, ended.out) == (2, "") and "density must be at least" in ended.err


def test_scored_tokens_follow_their_prompt_and_nothing_looks_ahead():
    model, window = tiny("llama", "cpu", **SMALL), torch.randint(VOCABULARY, (700,))
    want = model(window[None]).logits[0, -129:-1]
    torch.testing.assert_close(quality.continuation(model, window), want, atol=1e-3, rtol=1e-3)
    other = torch.cat((window[:-100], (window[-100:] + 1) % VOCABULARY))
    with sparse_prefill(model, top_p=0.3, min_tokens=128):
        first, second = (quality.continuation(model, ids) for ids in (window, other))
    assert torch.equal(first[:29], second[:29]) and not torch.equal(first[29], second[29])


def test_a_passkey_is_found_only_if_all_of_it_is_decoded():
    model, prompt = tiny("llama", "cpu", **SMALL), torch.randint(1, VOCABULARY, (30,))
    answer = model.generate(prompt[None], max_new_tokens=3, do_sample=False)[0, 30:]
    assert quality.finds(model, prompts.Passkey(prompt, None, answer))
    assert not quality.finds(model, prompts.Passkey(prompt, None, answer ^ torch.tensor([0, 0, 1])))


def test_calibration_sees_no_passage_of_the_prompts(tokenizer):
    cut = prompts.cut(f"{words(1500)} {words(1500)}", tokenizer, 2, 4, 256)
    passages = [{tuple(run) for run in part.unfold(1, 64, 1).flatten(0, 1).tolist()} for part in cut[::2]]
    assert cut.calibration.shape == (4, 256) and not passages[0] & passages[1]
    assert [len(key.prompt) + len(key.answer) for key in cut.passkeys] == [256, 256]
    with pytest.raises(ValueError, match="repeats itself"):
        prompts.cut(" ".join([words(100)] * 30), tokenizer, 2, 4, 256)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench model tiny", "pass --text FILE"),
        ("bench model ./absent --random-weights", "./absent does not exist"),
        ("bench model . --random-weights", "with a config.json"),
        ("bench model wan --random-weights", "diffusers' WanPipeline"),
        ("bench model bert --random-weights", "is a BertForMaskedLM"),
        (f"{SCORED} --text absent.txt", "cannot read absent.txt"),
        (f"{SCORED} --prompts 2", "has 3,500 tokens, and 2 prompts and 2 calibration samples of 1024 need 4,096"),
        (f"{SCORED} --length 4096", "at most 2048 tokens"),
        (f"{SCORED} --density nan", "--density must be above 0"),
        (f"{SCORED} --density 0.5 --max-error 0.1", "not both"),
        (f"{SCORED} --layers 1", "--layers needs --random-weights"),
        (f"{SCORED} --save text.txt", "--save text.txt exists"),
        (f"{SCORED} --save a.json --json a.json", "name the same file"),
        (f"{TIMED} --save a.json", "takes no --save"),
        (f"{TIMED} --layers 2", "the model has 1"),
    ],
)
def test_bad_input_is_named_before_the_weights_are_read(cli, model, line, cause):
    Path("tiny/model.safetensors").unlink()
    Path("wan").mkdir()
    Path("wan/model_index.json").write_text('{"_class_name": "WanPipeline"}')
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained("bert")
    ended = cli(line)
    assert ended.status == 2 and ended.err.count("\n") == 1 and cause in ended.err

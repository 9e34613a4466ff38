"""`sparsetile bench model`, on a tiny local model."""

import json
import random
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import sparsetile
from sparsetile.bench.chart import chart
from sparsetile.bench.results import Report
from sparsetile.cli.models import language_config, random_model

transformers = pytest.importorskip("transformers")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from sparsetile.bench.model import comparison, prompts, quality  # noqa: E402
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
    assert (default["backend"], exact["backend"], exact["density"]) == ("sdpa/flash", "torch", 1)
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
    ended = cli(f"{TIMED} --layers 1 --density 0.5 --method antidiagonal --json out.json")
    assert ended.status == 0 and "The weights are random" in ended.out and "divergence" not in ended.out
    assert [row["density"] for row in rows().values()] == [1, 1, 1, 21 / 36, 21 / 36]
    assert {(row["weights"], row["layers"], row["method"]) for row in rows().values()} == {
        ("random", 1, "antidiagonal")
    }


def test_the_example_configuration_has_the_size_of_llama_3_8b():
    config = language_config(str(Path(__file__).parents[2] / "examples/llama-3-8b.json"))
    assert random_model(config, None, None, torch.device("meta")).num_parameters() == 8_030_261_248


def test_a_hybrid_is_cut_to_layers_that_include_full_attention():
    config = transformers.AutoConfig.for_model("nemotron_h", hybrid_override_pattern="M-*-M*")
    with pytest.raises(ValueError, match="--layers must be at least 3"):
        random_model(config, 2, None, torch.device("meta"))
    assert len(random_model(config, 3, None, torch.device("meta")).model.layers) == 3


@pytest.mark.parametrize(("is_whole", "clock"), [(True, "cpu"), (False, "meta")])
def test_a_whole_model_is_timed_by_the_host_until_its_logits_arrive(monkeypatch, is_whole, clock):
    """A GPU's own clock starts after the host has run ahead, so it would hide the cost of the launches."""
    logits, model = mock.Mock(), types.SimpleNamespace(device=torch.device("meta"))
    monkeypatch.setattr(quality, "prefill", lambda *_: logits)
    monkeypatch.setattr(comparison, "race", lambda calls, device, effort: (device.type, calls["exact"]()))
    ready = {"exact": types.SimpleNamespace(model=model)}
    raced = comparison.Comparison(model, torch.zeros(1), None, None, {})._race(ready, None, is_whole)
    assert raced == (clock, logits.cpu() if is_whole else logits)


def test_a_model_that_forgets_its_cache_is_only_timed(cli, model, monkeypatch):
    monkeypatch.setattr(transformers.DynamicCache, "update", lambda self, keys, values, *_, **__: (keys, values))
    ended = cli(f"{SCORED} --density 0.9 --json out.json")
    assert "quality was not measured" in ended.out and "Quality is" not in ended.out
    assert [(row["ms"] > 0, row.get("perplexity")) for row in rows().values()] == [(True, None)] * 6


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


def test_a_tokenizer_that_is_larger_than_the_model_is_refused(cli, model):
    tiny("llama", "cpu", vocab_size=VOCABULARY - 1).config.save_pretrained("tiny")
    ended = cli(SCORED)
    assert ended.status == 2 and "gives tokens beyond the model's 63" in ended.err


def test_a_model_that_needs_its_positions_is_given_them():
    mixer = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
    model, ids = tiny("bamba", "cpu", attn_layer_indices=[0], num_hidden_layers=1, **mixer), torch.arange(1, 41)
    cache = quality.new_cache(model)
    quality.prefill(model, ids[:20], cache)
    torch.testing.assert_close(quality.prefill(model, ids[20:], cache), quality.prefill(model, ids))


@pytest.mark.parametrize(("kind", "attention_at"), [("llama", 1), ("bamba", 0), ("bamba", 1), ("jamba", 1)])
def test_a_forgotten_recurrent_state_is_noticed_however_little_it_matters(kind, attention_at):
    sizes = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "use_mamba_kernels": False}
    layers = {"attn_layer_indices": [attention_at], "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    model, ids = tiny(kind, "cpu", **sizes, **layers), torch.arange(128) % 40 + 1
    cache = quality.new_cache(model)
    quality.prefill(model, ids[:64], cache)
    in_parts, whole = quality.prefill(model, ids[64:], cache, 64), quality.prefill(model, ids, count=64)
    window = types.SimpleNamespace(blocks=ids[None])
    assert quality.forgets(model, window) != torch.allclose(in_parts, whole, atol=1e-4)


def window_of(tokenizer, length=1024):
    return prompts.cut(words(3 * length), tokenizer, 1, 2, length).windows[0]


@pytest.mark.parametrize("options", [{"top_p": 1.0}, {"top_p": 0.3, "local_tokens": 1}], ids=["exact", "sparse"])
def test_a_window_is_scored_as_its_whole_prompts_would_be(tokenizer, options):
    """The tokens after each prompt are decoded, so that no selection has seen them."""
    model, window = tiny("llama", "cpu", **SMALL | {"num_hidden_layers": 2}), window_of(tokenizer)
    window = window._replace(passkeys=window.passkeys[:1])
    with sparse_prefill(model, min_tokens=256, **options) as setting:
        scores = quality.score(model, setting, window)
    for ending in (1, prompts.ENDINGS):
        cache = quality.new_cache(model)
        with sparse_prefill(model, min_tokens=256, **options) as whole:
            first = quality.prefill(model, torch.cat((window.start, *window.blocks[:ending])), cache)
        want = torch.cat((first, model(window.blocks[None, ending, :-1], **cache).logits[0]))
        torch.testing.assert_close(scores.logits.split(128)[ending - 1], want, atol=2e-3, rtol=2e-3)
    assert scores.density == whole.density and (whole.density < 1) == (options["top_p"] < 1)


def test_each_passkey_is_asked_alone_and_found_only_if_all_of_it_is_decoded(tokenizer):
    model, window = tiny("llama", "cpu", **SMALL), window_of(tokenizer)
    passkeys = []
    for question in torch.randint(1, VOCABULARY, (2, 5)):
        prompt = torch.cat((window.start, window.blocks.flatten()[:-8], question))
        answer = model.generate(prompt[None], attention_mask=torch.ones(1, 1021), max_new_tokens=3, min_new_tokens=3)
        passkeys += [prompts.Passkey(question, answer[0, -3:] ^ torch.tensor([0, 0, wrong]), 0.5) for wrong in (1, 0)]
    assert quality.score(model, None, window._replace(passkeys=passkeys)).found == [False, True] * 2


def test_passkeys_lie_at_their_depths_and_differ():
    def tokenizer(text, **_):
        return types.SimpleNamespace(input_ids=list(text.encode()))

    window = prompts._hide_passkeys(tokenizer, torch.full((4100,), ord("-")), 0.5, random.Random(0))
    start = bytes(window.start.tolist())
    assert len(start) + window.blocks.numel() == 4096
    assert len({tuple(passkey.answer.tolist()) for passkey in window.passkeys}) == 8
    for question, answer, depth in window.passkeys:
        statement = bytes([*question.tolist(), *answer.tolist()]).partition(b"? ")[2]
        assert start.count(statement) == 1 and start.index(statement) / len(start) == pytest.approx(depth, abs=0.03)
    with pytest.raises(ValueError, match="--length must be at least 1280"):
        prompts._hide_passkeys(tokenizer, torch.full((1200,), ord("-")), 0.5, random.Random(0))


def test_calibration_sees_no_passage_of_the_prompts(tokenizer):
    cut = prompts.cut(f"{words(3100)} {words(3100)}", tokenizer, 1, 3, 1024)
    passages = [{tuple(run) for run in part.flatten().unfold(0, 64, 1).tolist()} for part in cut[::2]]
    assert cut.calibration.shape == (3, 1024) and not passages[0] & passages[1]
    with pytest.raises(ValueError, match="repeats itself"):
        prompts.cut(" ".join([words(100)] * 50), tokenizer, 1, 3, 1024)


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
        (f"{SCORED} --save text.txt --overwrite", "--save text.txt would replace a file that this command reads"),
        (f"{TIMED} --json tiny/config.json --overwrite", "would replace a file that this command reads"),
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

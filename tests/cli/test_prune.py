"""`sparsetile prune`, on a tiny model whose tokens are words."""

import os
import re
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.cli import prune
from sparsetile.pruning.perplexity import token_windows, tokenise
from tests.pruning.models import VOCABULARY, language_model, sparse_names

transformers = pytest.importorskip("transformers")


def words(ids):
    return " ".join(f"w{number:02}" for number in ids)


def word_tokenizer(first_token=False):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    core = Tokenizer(models.WordLevel({f"w{number:02}": number for number in range(VOCABULARY)}, unk_token="w01"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    if first_token:
        core.post_processor = processors.TemplateProcessing(single="w00 $A", special_tokens=[("w00", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="w00")


@pytest.fixture
def model(cli):
    model = language_model()
    model.save_pretrained("model")
    word_tokenizer().save_pretrained("model")
    Path("text.txt").write_text(words(torch.randint(2, VOCABULARY, (400,)).tolist()))
    return model


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt"])
def test_the_perplexities_are_those_of_the_two_checkpoints(cli, model, method):
    ids = torch.randint(2, VOCABULARY, (3, 32))
    Path("held.jsonl").write_text("".join(f'{{"text": "{words(row)}"}}\r\n' for row in ids.tolist()), "utf-16")
    ended = cli(f"prune model out --method {method} --text text.txt --eval-text held.jsonl")
    assert ended.status == 0, ended.err
    loaded = sparsetile.load_sparse("out")
    for when, which in (("before", model), ("after", loaded)):
        printed = float(re.search(rf"Perplexity {when}: ([\d.]+)", ended.out)[1])
        assert printed == pytest.approx(which(ids, labels=ids).loss.exp().item(), rel=5e-3)
    assert len(sparse_names(loaded)) == 14 and "Pruned 14 layers" in ended.out
    assert transformers.AutoTokenizer.from_pretrained("out")("w07")["input_ids"] == [7]


@pytest.fixture
def seen(monkeypatch):
    """The windows that are calibrated on and measured on."""
    seen = {}
    monkeypatch.setattr(prune, "sparsify", lambda *_, calibration, **__: seen.update(used=torch.cat(calibration)))
    monkeypatch.setattr(prune, "perplexity", lambda _, windows, __: seen.update(held=windows) or 1.0)
    return seen


def test_held_out_text_is_not_calibrated_on(cli, model, seen):
    Path("text.txt").write_text(words([5] * 360 + [9] * 40))
    assert "11 windows of 32 tokens (the text is too short for 128)" in cli("prune model out --text text.txt").out
    assert seen["used"].unique().tolist() == [5] and seen["held"].unique().tolist() == [9]


@pytest.mark.parametrize("form", ["half of it", "in other records", "the file's own end"])
def test_passages_that_perplexity_is_measured_on_are_left_out_of_calibration(cli, model, seen, form):
    own, shared = torch.randint(2, 32, (320,)).tolist(), torch.randint(32, VOCABULARY, (64,)).tolist()
    if form == "the file's own end":
        Path("text.txt").write_text(words([*own[:7], *shared, *own[7:], *own[:192], *shared]))
    else:
        Path("text.txt").write_text(words([*own[:7], *shared, *own[7:]]))
        starts = (0, 16, 32, 48) if form == "half of it" else (48, 16, 0, 32)
        Path("held.jsonl").write_text("".join(f'"{words(shared[start : start + 16])}"\n' for start in starts))
    ended = cli("prune model out --text text.txt" + " --eval-text held.jsonl" * (form != "the file's own end"))
    assert "Left out of calibration: 64 tokens" in ended.out
    assert seen["used"].flatten().tolist()[:320] == own and seen["used"].max() < 32 <= seen["held"].min()


def test_calibration_text_that_is_all_measured_on_is_refused(cli, model):
    Path("held.txt").write_text("w02 " + Path("text.txt").read_text())
    assert "flatters" in cli("prune model out --text text.txt --eval-text held.txt").err


def test_a_model_whose_json_files_were_saved_by_an_editor(cli, model):
    for path in Path("model").glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    ended = cli("prune model out --method magnitude --text text.txt")
    assert ended.status == 0, ended.err
    assert transformers.AutoTokenizer.from_pretrained("out")("w07")["input_ids"] == [7]


@pytest.mark.parametrize("repeats", [7, 700])
def test_windows_are_spread_and_start_as_the_tokenizer_does(repeats):
    text = words([number for number in range(2, 42) for _ in range(repeats)])
    tokenizer = word_tokenizer(first_token=True)
    windows = token_windows(tokenise(text, tokenizer, 4, 8), tokenizer, 4, 8)
    assert windows.shape == (4, 8) and windows[:, 0].tolist() == [0] * 4
    assert windows[:, -1].tolist() == [2, 12, 22, 32]


def test_options_reach_the_result_and_overwriting_takes_a_flag(cli, model):
    assert "Perplexity was not measured" in cli("prune model out --method magnitude").out
    again = "prune model out --method magnitude --skip mlp,layers.0 --quantize int8 --dtype fp16 --device cpu"
    assert "pass --overwrite" in cli(again).err
    assert len(sparse_names(sparsetile.load_sparse("out"))) == 14
    assert cli(again + " --overwrite").status == 0
    loaded = sparsetile.load_sparse("out")
    assert [loaded.get_submodule(name).weight.dtype for name in sparse_names(loaded)] == [torch.int8] * 4
    assert loaded.dtype == torch.float16
    assert "already compressed" in cli("prune out other --method magnitude").err


def test_a_float32_model_without_a_tokenizer(cli):
    language_model(dtype=torch.float32).save_pretrained("bare")
    Path("text.txt").write_text("some text")
    assert "no tokenizer" in cli("prune bare out --text text.txt").err
    assert "converted to bfloat16" in cli("prune bare out --method magnitude").out
    assert sparsetile.load_sparse("out").dtype == torch.bfloat16


def test_the_result_is_kept_if_its_name_is_taken_meanwhile(cli, model, monkeypatch):
    def sparsify(*args, **kwargs):
        Path("out").write_text("theirs")
        return sparsetile.sparsify(*args, **kwargs)

    monkeypatch.setattr(prune, "sparsify", sparsify)
    ended = cli("prune model out --method magnitude")
    assert ended.status == 2 and Path("out").read_text() == "theirs"
    assert len(sparse_names(sparsetile.load_sparse(ended.err.rpartition(" is in ")[2].strip()))) == 14


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model out", "needs calibration text"),
        ("model out --text absent.txt", "cannot read absent.txt: No such file"),
        ("./absent out --text text.txt", "does not exist"),
        ("model model --text text.txt --overwrite", "never replaced"),
        ("model . --text text.txt --overwrite", "current folder"),
        ("model absent/out --text text.txt", "does not exist"),
        ("model out --text text.txt --eval-text text.txt", "flatters"),
        ("model out --text text.txt --length 33", "at most 32"),
        ("model out --text model/generation_config.json", "--field"),
        ("model out --text text.txt --skip nothing", "matches no linear layer"),
        ("model out --text text.txt --device cuda:99", "cannot be used"),
        ("model out --method best", "magnitude"),
    ],
)
def test_mistakes_are_refused_before_the_work(cli, model, line, message):
    ended = cli(f"prune {line}")
    assert ended.status == 2 and message in ended.err and "Perplexity" not in ended.out
    assert sorted(os.listdir()) == ["model", "text.txt"]


def test_too_little_text_is_refused(cli, model):
    Path("text.txt").write_text(words([5] * 100))
    assert "too few for a window of 32 tokens" in cli("prune model out --text text.txt").err

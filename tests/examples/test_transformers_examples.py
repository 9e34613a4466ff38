"""The examples that run transformers models, on tiny random models."""

import random
import runpy
import sys
from pathlib import Path

import pytest
import torch

import sparsetile

transformers = pytest.importorskip("transformers")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from tests.integrations.transformers.models import VOCABULARY, tiny  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        """The words of each line that it prints."""
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return run_example


@pytest.fixture
def inputs(tmp_path):
    """A text, and the option that names a model with a tokenizer for it."""
    words = [f"w{number}" for number in range(VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny("mixtral", "cpu").save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=1000)))
    return tmp_path / "text.txt", "--model", tmp_path


def test_sparse_decoding_quality(run, inputs, tmp_path):
    tiny("llama", "cpu").save_pretrained(tmp_path)
    options = "--tokens", 900, "--prompts", 1, "--top-k", 15, 4, "--skip-layers", 0
    _, _, exact, *fp8, _, whole, sparse = run("sparse_decoding_quality.py", *inputs, *options)
    assert whole[1:] == exact[1:] and sparse[1] != exact[1]
    assert len({row[1] for row in fp8}) == 3 and all(0 < abs(float(row[1]) / float(exact[1]) - 1) < 0.1 for row in fp8)


def test_int8_accuracy(run, inputs, tmp_path):
    tiny("llama", "cpu", num_hidden_layers=2).save_pretrained(tmp_path)
    layers, _, _, _, *rows = run("int8_accuracy.py", *inputs, "--tokens", 400, "--windows", 2)
    assert len(layers[3:]) == 2 and all(0.1 < float(error.rstrip("%")) < 4.5 for error in layers[3:])
    assert [row[0] for row in rows] == ["dense", "sparse"]
    assert all(0 < abs(float(row[-2]) / float(row[-3]) - 1) < 0.02 for row in rows)


def test_quantize_moe(run, inputs):
    _, *rows = run("quantize_moe.py", *inputs, "--tokens", 200, "--windows", 1)
    assert [row[0] for row in rows] == ["bf16", "int8", "fp8"]
    assert all(0 < abs(float(row[3]) / float(rows[0][3]) - 1) < 0.05 for row in rows[1:])


def test_distilling_wins_quality_back(run, inputs, tmp_path):
    teacher = tiny("llama", "cpu")
    teacher.save_pretrained(tmp_path)
    own = teacher.generate(torch.ones(40, 1, dtype=torch.long), do_sample=True, top_k=3, max_new_tokens=31)
    inputs[0].write_text(" ".join(f"w{token}" for token in own.flatten().tolist()))
    options = "--tokens", 32, "--steps", 40, "--rate", 3e-3, "--out", tmp_path / "out"
    dense, pruned, distilled = (float(row[1]) for row in run("distill_2_4.py", *inputs, *options)[1:])
    assert dense < distilled < pruned
    assert isinstance(sparsetile.load_sparse(tmp_path / "out").model.layers[0].mlp.up_proj, sparsetile.SparseLinear)


def test_a_text_that_is_short_or_missing_is_named(run, inputs):
    with pytest.raises(SystemExit, match="has 1000 tokens, and 12 windows of 1024 need 12288"):
        run("quantize_moe.py", *inputs)
    with pytest.raises(SystemExit, match="Cannot read absent"):
        run("quantize_moe.py", "absent")

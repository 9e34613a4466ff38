import runpy
import sys
from pathlib import Path

import pytest
import torch

import sparsetile

SCRIPT = str(Path(__file__).parents[2] / "examples" / "train_with_block_mask.py")


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
    runpy.run_path(SCRIPT, run_name="__main__")


def test_both_models_learn_alike(monkeypatch, capsys):
    run(monkeypatch)
    printed = capsys.readouterr().out
    print(printed)
    curve = [float(line.split()[1]) for line in printed.splitlines() if line[4:5] == "%"]
    assert len(curve) == 10
    assert curve[-1] < 0.7 * curve[0]
    expected = "torch"
    if torch.cuda.is_available():
        expected = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "portable"
    assert f"back end: {expected}\n" in printed


def test_fails_when_attention_is_wrong(monkeypatch):
    attention = sparsetile.attention

    def reading_the_next_byte(q, k, v, **options):
        return attention(q, k, v, **options) + v.roll(-1, 1)

    monkeypatch.setattr(sparsetile, "attention", reading_the_next_byte)
    with pytest.raises(SystemExit, match="The losses part"):
        run(monkeypatch, "--steps", "20")

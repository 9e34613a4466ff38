"""What the examples share: a model, a text cut into windows, and the loss."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_model(name: str, **options: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **options).to(DEVICE).eval()


def read_tokens(path: Path, model: str, count: int, tokens: int) -> tuple[PreTrainedTokenizerBase, Tensor]:
    """The model's tokenizer, and the text's ids, which have to fill `count` windows of `tokens`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    if len(ids) < count * tokens:
        sys.exit(f"{path} has {len(ids)} tokens, and {count} windows of {tokens} need {count * tokens}.")
    return tokenizer, ids.to(DEVICE)


def read_windows(path: Path, model: str, count: int, tokens: int) -> tuple[PreTrainedTokenizerBase, Tensor]:
    """The model's tokenizer, and `(count, tokens)` ids: windows from the middles of equal parts of the text."""
    tokenizer, ids = read_tokens(path, model, count, tokens)
    part = len(ids) // count
    first = (part - tokens) // 2
    return tokenizer, ids[: count * part].view(count, part)[:, first : first + tokens]


def losses(logits: Tensor, ids: Tensor) -> Tensor:
    """Of each token of one sequence but the first. Only a few rows of logits are widened at a time."""
    parts = zip(logits[:-1].split(512), ids[1:].split(512), strict=True)
    return torch.cat([F.cross_entropy(some.float(), targets, reduction="none") for some, targets in parts])


@torch.no_grad()
def perplexity(model: PreTrainedModel, windows: Tensor) -> float:
    each = [losses(model(ids[None], use_cache=False).logits[0], ids) for ids in windows]
    return torch.cat(each).mean().exp().item()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)

"""What the examples share: a model, a text cut into windows, passkeys, and the loss."""

import random
import sys
from collections.abc import Iterator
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


def hide_passkeys(tokenizer: PreTrainedTokenizerBase, windows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each window a prompt, which of its tokens are the text's own, and the answer. Depths are spread evenly."""
    asking = "\n\nWhat is the pass key? The pass key is"
    for number, key in enumerate(random.Random(0).choices(range(10_000, 100_000), k=len(windows))):
        texts = f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n", asking, f"{asking} {key}"
        statement, question, answered = (
            windows.new_tensor(tokenizer(text, add_special_tokens=False).input_ids) for text in texts
        )
        text = windows[number, len(statement) + len(answered) :]
        place = int(len(text) * ((number + 0.5) / len(windows)))
        prompt = torch.cat((text[:place], statement, text[place:], question))
        is_text = torch.ones_like(prompt, dtype=torch.bool)
        is_text[place : place + len(statement)] = is_text[-len(question) :] = False
        yield prompt, is_text, answered[len(question) :]  # Alone, the key might be given other tokens.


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

"""Cuts text into windows of tokens, and scores a causal language model's predictions on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

CHARACTERS_PER_TOKEN = 16
"""More than any usual text has, so that a piece of this many characters for each token fills a window."""

_TOKENISED_AT_ONCE = 2**20  # Characters. A tokenizer takes about a hundred times its text's size in memory.
_LOSS_ROWS = 256  # Tokens whose logits are widened to fp32 at a time.


def tokenise(text: str, tokenizer: Any, count: int, length: int) -> Tensor:
    """The tokens of the text, or of evenly spread pieces of a text that is far longer than `count` windows."""
    piece = length * CHARACTERS_PER_TOKEN
    if len(text) > count * piece:
        starts = (index * len(text) // count for index in range(count))
        text = "\n\n".join(text[start : start + piece] for start in starts)
    parts = (text[start : start + _TOKENISED_AT_ONCE] for start in range(0, len(text) + 1, _TOKENISED_AT_ONCE))
    ids = (tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"] for part in parts)
    return torch.cat([torch.tensor(part, dtype=torch.int64) for part in ids])


def without_passages(tokens: Tensor, windows: Tensor, run: int) -> Tensor:
    """`tokens` without every passage of `run` or more that the windows have too."""
    run = min(run, windows.shape[1] - 1)
    if len(tokens) < run:
        return tokens

    def hashes(sequence: Tensor) -> Tensor:
        value = torch.zeros_like(sequence[..., run - 1 :])
        for column in sequence.unfold(-1, run, 1).unbind(-1):
            value = (value + column + 1) * 0x2545F4914F6CDD1D  # It wraps around.
        return value

    starts = torch.isin(hashes(tokens), hashes(windows))
    shared = torch.zeros_like(tokens, dtype=torch.bool)
    for offset in range(run):
        shared[offset : offset + len(starts)] |= starts
    return tokens[~shared]


def token_windows(tokens: Tensor, tokenizer: Any, count: int, length: int) -> Tensor:
    """`(count, length)`, spread evenly over the tokens without overlap. Few tokens give fewer windows, or none."""
    # A model that is trained with a first token misbehaves without it.
    first = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    body = length - len(first)
    windows = tokens[: len(tokens) // body * body].view(len(tokens) // body, body)
    if len(windows) > count:
        windows = windows[torch.arange(count) * len(windows) // count]
    return torch.cat((tokens.new_tensor(first).expand(len(windows), len(first)), windows), 1)


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor, starting: Callable[[], None]) -> float:
    """Over every token but each window's first. `starting` is called before each window."""
    windows = windows.to(next(model.parameters()).device)
    total = torch.zeros((), dtype=torch.float64, device=windows.device)
    for window in windows:
        starting()
        logits = model(window[None], use_cache=False).logits[0, :-1]
        for rows, targets in zip(logits.split(_LOSS_ROWS), window[1:].split(_LOSS_ROWS), strict=True):
            total += nn.functional.cross_entropy(rows.float(), targets, reduction="sum")
    return (total / windows[:, 1:].numel()).exp().item()


def divergences(logits: Tensor, reference: Tensor) -> Tensor:
    """Each row's KL divergence from the reference's predictions, in nats."""
    theirs = reference.log_softmax(1)
    terms = nn.functional.kl_div(logits.log_softmax(1), theirs, log_target=True, reduction="none")
    return terms.masked_fill(theirs == -torch.inf, 0).sum(1)

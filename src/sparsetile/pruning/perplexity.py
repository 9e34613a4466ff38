"""Cuts text into windows of tokens, and measures a causal language model's perplexity on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_MOST_CHARACTERS_PER_TOKEN = 16
_LOSS_ROWS = 256  # Tokens whose logits are widened to fp32 at a time.


def token_windows(text: str, tokenizer: Any, count: int, length: int) -> Tensor:
    """`(count, length)`, spread evenly over the text without overlap. A short text gives fewer, or none."""
    piece = length * _MOST_CHARACTERS_PER_TOKEN
    if len(text) > count * piece:  # Only what can be needed is tokenised.
        starts = (index * len(text) // count for index in range(count))
        text = "\n\n".join(text[start : start + piece] for start in starts)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.int64)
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

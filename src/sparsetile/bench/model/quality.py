"""Runs a prompt as `generate` does, and scores the tokens after it, which no selection of blocks has seen."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from sparsetile.bench.model.prompts import Passkey
from sparsetile.integrations.transformers.visibility import DECODED_TOKENS
from sparsetile.pruning.perplexity import divergences

SCORED_TOKENS = 128


def new_cache(model: Any) -> dict[str, DynamicCache]:
    """An empty cache, under the model's keyword for it, which transformers has renamed."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {keyword: DynamicCache(config=model.config)}


@torch.no_grad()
def prefill(model: Any, prompt: Tensor, cache: dict[str, DynamicCache] | None = None) -> Tensor:
    """Fills a cache, and returns the logits `(1, vocabulary)` of the next token."""
    last = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    return model(prompt[None], use_cache=True, **(cache or new_cache(model)), **last).logits[0, -1:]


@torch.no_grad()
def _logits_of(model: Any, prompt: Tensor, following: Tensor) -> Tensor:
    """What predicts each following token. They are fed in so few at a time that they count as decoding."""
    cache = new_cache(model)
    logits = [prefill(model, prompt.to(model.device), cache)]
    for some in following[:-1].to(model.device).split(DECODED_TOKENS) if len(following) > 1 else ():
        logits.append(model(some[None], use_cache=True, **cache).logits[0])
    return torch.cat(logits).cpu()


def continuation(model: Any, window: Tensor) -> Tensor:
    """The logits of the window's last tokens, after the rest as a prompt."""
    return _logits_of(model, window[:-SCORED_TOKENS], window[-SCORED_TOKENS:])


def finds(model: Any, passkey: Passkey) -> bool:
    """Whether greedy decoding gives the answer."""
    return torch.equal(_logits_of(model, passkey.prompt, passkey.answer).argmax(1), passkey.answer)


def divergence(logits: list[Tensor], reference: list[Tensor]) -> float:
    """The mean KL divergence from the reference's predictions, in nats for each token."""
    each = [divergences(ours.double(), theirs.double()) for ours, theirs in zip(logits, reference, strict=True)]
    return float(torch.cat(each).mean().clamp(min=0))


def perplexity(logits: list[Tensor], windows: Tensor) -> float:
    pairs = zip(logits, windows[:, -SCORED_TOKENS:], strict=True)
    return float(torch.stack([F.cross_entropy(some.double(), targets) for some, targets in pairs]).mean().exp())

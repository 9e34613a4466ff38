"""Runs a prompt as `generate` does, and scores the tokens after it, which no selection of blocks has seen."""

import copy
import inspect
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from sparsetile.bench.model.prompts import BLOCK, Passkey, Window
from sparsetile.integrations._setting import SparseSetting
from sparsetile.integrations.transformers.visibility import DECODED_TOKENS
from sparsetile.pruning.perplexity import divergences
from sparsetile.runtime.private import tree_map_only

Cache = dict[str, DynamicCache]


class Scores(NamedTuple):
    density: float  # of the longest prompt
    logits: Tensor  # (scored tokens, vocabulary)
    found: list[bool]


def new_cache(model: Any) -> Cache:
    """An empty cache, under the model's keyword for it, which transformers has renamed."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {keyword: DynamicCache(config=model.config)}


def _forward(model: Any, tokens: Tensor, cache: Cache, **options: Any) -> Tensor:
    """`generate` states the positions, and some models would count them from 0 again otherwise."""
    (filled,) = cache.values()
    if (seen := filled.get_seq_length()) and "position_ids" in inspect.signature(model.forward).parameters:
        options["position_ids"] = torch.arange(seen, seen + len(tokens), device=tokens.device)[None]
    return model(tokens[None], use_cache=True, **cache, **options).logits[0]


@torch.no_grad()
def prefill(model: Any, prompt: Tensor, cache: Cache | None = None, count: int = 1) -> Tensor:
    """Fills a cache, and returns the logits `(count, vocabulary)` of the last tokens."""
    last = {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    return _forward(model, prompt, cache or new_cache(model), **last)[-count:]


@torch.no_grad()
def _logits_of(model: Any, cache: Cache, first: Tensor, following: Tensor) -> Tensor:
    """What predicts each following token. They are fed in so few at a time that they count as decoding."""
    logits = [first]
    for some in following[:-1].to(model.device).split(DECODED_TOKENS) if len(following) > 1 else ():
        logits.append(_forward(model, some, cache))
    return torch.cat(logits).cpu()


def _finds(model: Any, cache: Cache, text: Tensor, passkey: Passkey) -> bool:
    """Whether greedy decoding gives the answer, after a last block of the prompt that ends with the question."""
    room = len(text) - len(passkey.question) - len(passkey.answer)
    block = torch.cat((text[: max(room, 0)], passkey.question)).to(model.device)
    logits = _logits_of(model, cache, prefill(model, block, cache), passkey.answer)
    return torch.equal(logits.argmax(1), passkey.answer)


def score(model: Any, setting: SparseSetting | None, window: Window) -> Scores:
    """One pass over the window serves all its prompts and questions. Each goes on from a copy of the cache."""
    cache, logits = new_cache(model), []
    if setting:
        setting.reset()
    prefill(model, window.start.to(model.device), cache)
    for block, following in itertools.pairwise(window.blocks):
        last = prefill(model, block.to(model.device), cache)
        logits.append(_logits_of(model, copy.deepcopy(cache), last, following))
    density = (setting and setting.density) or 1.0
    found = [_finds(model, copy.deepcopy(cache), window.blocks[-1], passkey) for passkey in window.passkeys]
    return Scores(density, torch.cat(logits), found)


def drift(model: Any, window: Window, logits: Tensor) -> float:
    """How far the last block of what `score` gave diverges from a single pass over the window."""
    whole = torch.cat((window.start, *window.blocks))[:-1].to(model.device)
    return divergence([logits[-BLOCK:]], [prefill(model, whole, count=BLOCK).cpu()])


def forgets(model: Any, window: Window) -> bool:
    """Whether the model ignores its recurrent state when several tokens follow a cache. `drift` can miss that."""
    start, following = window.blocks[0].to(model.device).chunk(2)
    cache = new_cache(model)
    prefill(model, start, cache)
    spoiled = copy.deepcopy(cache)
    states = [getattr(layer, "recurrent_states", None) for filled in spoiled.values() for layer in filled.layers]
    changed: list[Tensor] = []
    tree_map_only(Tensor, lambda state: changed.append(state.fill_(100)), states)
    # A state may have faded by the last token, so all tokens are compared.
    return bool(changed) and torch.equal(*(prefill(model, following, one, len(following)) for one in (cache, spoiled)))


def divergence(logits: list[Tensor], reference: list[Tensor]) -> float:
    """The mean KL divergence from the reference's predictions, in nats for each token."""
    each = [divergences(ours.double(), theirs.double()) for ours, theirs in zip(logits, reference, strict=True)]
    return float(torch.cat(each).mean().clamp(min=0))


def perplexity(logits: list[Tensor], windows: list[Window]) -> float:
    pairs = zip(logits, (window.blocks[1:].flatten() for window in windows), strict=True)
    return float(torch.stack([F.cross_entropy(some.double(), targets) for some, targets in pairs]).mean().exp())

"""Finds out, in one short forward pass, whether continuous batching can run a model right.

That batching packs requests into one row and makes no mask, so a model that needs more than causal attention with a
window would go wrong in silence.
"""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

import sparsetile
from sparsetile.integrations.transformers.architectures import NAME
from sparsetile.integrations.transformers.attention import PAIR_TERMS, attention_forward
from sparsetile.integrations.transformers.masks import LazyMask, make_mask
from sparsetile.integrations.transformers.paged import RULES
from sparsetile.integrations.transformers.rules import Rule, recognise

_TOKENS = 8
_CACHED = "sparsetile_cached"
_one_at_a_time = threading.Lock()


class _Unfit(Exception):
    """Its message is the cause."""


def screen(model: Any) -> None:
    """Record what each of the model's layers sees, or raise a `ValueError` with the reason that it cannot be run."""
    try:
        RULES.update(_Trial(model).run())
    except _Unfit as unfit:
        raise ValueError(
            f"sparsetile cannot run {type(model).__name__} under continuous batching: {unfit}; use generate instead"
        ) from unfit.__cause__


def cached_windows(config: Any) -> list[int | None]:
    """How many of each layer's latest keys transformers' paged cache keeps, or None for all."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    if others := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise _Unfit(f"the paged cache does not hold layers of type {', '.join(others)}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


class _Trial:
    """Runs the same text twice in one row, and stands in for our two registered functions meanwhile."""

    def __init__(self, model: Any) -> None:
        self.model, self.config, self.thread = model, model.config.get_text_config(), threading.get_ident()
        self.caching: Any = importlib.import_module("transformers.generation.continuous_batching.cache")
        self.model_updates_cache = hasattr(self.caching, "HookedDummyCache")
        self.bounds = torch.arange(3, dtype=torch.int32, device=model.device) * _TOKENS
        self.rules: dict[nn.Module, Rule] = {}
        self.layers: list[int] = []

    def run(self) -> dict[nn.Module, Rule]:
        if self.model.config.is_encoder_decoder:
            raise _Unfit("it has an encoder")
        if getattr(self.model, "_is_stateful", False):
            raise _Unfit("it has a recurrent state, which the paged cache does not hold")
        positions = torch.arange(_TOKENS, device=self.model.device).repeat(1, 2)
        inputs = {"input_ids": positions + 3, "position_ids": positions, "use_cache": False, "read_index": []}
        if self.model_updates_cache:
            inputs["cache"] = cache = self.caching.HookedDummyCache()
            cache.update = self._update
        try:
            self.windows = cached_windows(self.config)
            with _one_at_a_time, self._standing_in(), torch.no_grad():
                logits = self.model(**inputs).logits
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise _Unfit(f"it fails on a packed batch with {error!r}") from error
        if sorted(self.layers) != list(range(len(self.windows))):
            raise _Unfit(f"each of its {len(self.windows)} layers must attend once, but the calls were {self.layers}")
        first, second = logits[0].float().nan_to_num(0, 0, 0).chunk(2)
        tolerance = 0.05 if self.model.dtype.itemsize < 4 else 1e-3
        if (first - second).norm() > tolerance * first.norm():
            raise _Unfit("a request's result depends on its place in the batch, or on the requests before it")
        return self.rules

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            AttentionInterface.register(NAME, self._attend)
            AttentionMaskInterface.register(NAME, self._mask)
            yield
        finally:
            AttentionInterface.register(NAME, attention_forward)
            AttentionMaskInterface.register(NAME, make_mask)
            for module in training:
                module.training = True

    def _update(self, key: Tensor, value: Tensor, layer_idx: int, kwargs: Any = None) -> tuple[Tensor, Tensor]:
        if kwargs is None:
            raise _Unfit(f"layer {layer_idx} does not tell the cache where the requests and their pages are")
        kwargs[_CACHED] = key, value
        return key, value

    def _mask(self, *arguments: Any, **keywords: Any) -> LazyMask | Tensor | None:
        """`make_mask` drops a window that is longer than the text."""
        mask = make_mask(*arguments, **keywords)
        if threading.get_ident() == self.thread and isinstance(mask, LazyMask):
            mask.visibility = mask.visibility._replace(rule=recognise(keywords["mask_function"]) or Rule())
        return mask

    def _attend(self, module: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
        if threading.get_ident() != self.thread:
            return attention_forward(module, *arguments, **keywords)
        given = dict(zip(("query", "key", "value", "attention_mask"), arguments, strict=False)) | keywords
        name, index = type(module).__name__, getattr(module, "layer_idx", None)
        if "read_index" not in given or not isinstance(index, int):
            raise _Unfit(f"{name} is not told where the requests and their pages are")
        if terms := [term for term in (*PAIR_TERMS, "block_indices") if given.get(term) is not None]:
            raise _Unfit(f"{name} needs `{terms[0]}`, which covers no cached keys")
        mask = given.get("attention_mask")
        if not isinstance(mask, LazyMask) or mask.was_built() or not mask.visibility.rule.causal:
            raise _Unfit(f"{name} needs a mask other than a causal one with a window")
        reach, kept = mask.visibility.rule.reach, self.windows[index]
        if kept is not None and (reach is None or reach >= kept):
            raise _Unfit(f"layer {index} sees more than the sliding_window of {kept} keys that the paged cache keeps")
        self._check_cached(name, given)
        self.rules[module] = Rule(True, reach)
        self.layers.append(index)
        q, k, v = (given[part][0].transpose(0, 1) for part in ("query", "key", "value"))
        bounds = self.bounds.to(q.device)
        options: dict[str, Any] = {"causal": True, "scale": given.get("scaling"), "softcap": given.get("softcap")}
        return sparsetile.attention_varlen(q, k, v, bounds, bounds, _TOKENS, _TOKENS, **options)[None], None

    def _check_cached(self, name: str, given: dict[str, Any]) -> None:
        key, value = given["key"], given["value"]
        if not self.model_updates_cache:
            try:
                heads, dim = self.caching.find_num_kv_heads(self.config), self.caching.find_head_dim(self.config)
            except RuntimeError as error:
                raise _Unfit("its layers' heads differ in size, and the paged cache has one shape for all") from error
            if key.shape[1] > heads or key.shape[3] != dim or value.shape != key.shape:
                raise _Unfit(f"the keys and values of {name} do not have the shape of the paged cache")
        elif _CACHED not in given:
            raise _Unfit(f"{name} has no keys of its own in the paged cache")
        elif has_latents(self.config):
            return
        elif value.shape != key.shape:
            raise _Unfit(f"the keys and values of {name} differ in shape, which the paged cache does not allow")
        elif given[_CACHED][0] is not key or given[_CACHED][1] is not value:
            raise _Unfit(f"{name} changes its keys or values after it has cached them")


def has_latents(config: Any) -> bool:
    """Whether the cache holds latents, from which each pass computes the keys and values."""
    return getattr(config, "kv_lora_rank", None) is not None

"""Turns sparse prefill on and off, and reports the density that it reached."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sparsetile.integrations._setting import SparseSetting, selection_keywords
from sparsetile.integrations.transformers.masks import DECODED_TOKENS
from sparsetile.integrations.transformers.patterns import ATTRIBUTE, Pattern, Selected, Streaming
from sparsetile.integrations.transformers.registration import NAME, register
from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.runtime.scalars import check_int

_METHODS = ("antidiagonal", "pooled", "streaming")
_RECOMMENDED_TOP_P = 0.98


class SparsePrefill(SparseSetting):
    """What `sparse_prefill` returns. Its densities are shares of the causally visible blocks, in eager calls."""

    def __init__(self, layers: dict[int, tuple[nn.Module, Pattern]]) -> None:
        super().__init__({index: pattern.count for index, (_, pattern) in layers.items()})
        self._layers = layers

    def remove(self) -> None:
        """Make these layers exact again. The densities stay readable."""
        for module, pattern in self._layers.values():
            if getattr(module, ATTRIBUTE, None) is pattern:
                delattr(module, ATTRIBUTE)

    def __repr__(self) -> str:
        ran = len(self.layer_densities)
        if not ran:
            return f"SparsePrefill(no eager sparse call yet in {len(self._layers)} layers)"
        return f"SparsePrefill(kept {self.density:.1%} of the visible blocks in {ran} of {len(self._layers)} layers)"


def sparse_prefill(
    model: PreTrainedModel,
    method: str = "antidiagonal",
    *,
    top_p: float | Sequence[float] | Tensor | None = None,
    top_k: int | None = None,
    stride: int | None = None,
    local_tokens: int | None = None,
    sink_tokens: int | None = None,
    heads: Iterable[int] | None = None,
    layers: Iterable[int] | None = None,
    block_size: int | tuple[int, int] = 128,
    min_tokens: int = 1024,
) -> SparsePrefill:
    """Switch the model to sparsetile's attention, and make long prompts sparse. Decoding and training stay exact.

    Args:
        method: "antidiagonal" or "pooled" select blocks for each prompt. "streaming" keeps a fixed window.
        top_p: With `top_k` and `stride`, as for `sparsetile.select_blocks`, but 0.98 if `top_k` is not given either.
        local_tokens: Every query sees this many latest tokens, its own included: 128 by default, 1024 when streaming.
        sink_tokens: A streaming head also sees this many first tokens: 128 by default.
        heads: The query heads that stream. The default is all.
        layers: The layers to make sparse; negative numbers count from the end. The default is all.
        block_size: The blocks that are selected, and in which the density is counted.
        min_tokens: A call with fewer new tokens stays exact.
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {method!r}")
    selection: dict[str, Any] = {"top_p": top_p, "top_k": top_k, "stride": stride}
    streaming = {"sink_tokens": sink_tokens, "heads": heads}
    for name, value in (selection if method == "streaming" else streaming).items():
        if value is not None:
            raise ValueError(f"{name} has no meaning for method={method!r}")
    if local_tokens is None:
        local_tokens = 1024 if method == "streaming" else 128
    min_tokens = _at_least("min_tokens", min_tokens, DECODED_TOKENS + 1)
    common = block_pair(block_size), min_tokens, _at_least("local_tokens", local_tokens, 1)
    modules = _causal_layers(model)
    config: Any = model.config.get_text_config(decoder=True)
    chosen = modules if layers is None else _indices("layers", layers, config.num_hidden_layers)
    if missing := [index for index in chosen if index not in modules]:
        raise ValueError(f"layers {missing} have no causal attention; those that do are {list(modules)}")

    patterns: dict[int, Pattern]
    if method == "streaming":
        sinks = _at_least("sink_tokens", 128 if sink_tokens is None else sink_tokens, 0)
        streams = torch.full((config.num_attention_heads,), heads is None)
        if heads is not None:
            streams[_indices("heads", heads, len(streams))] = True
        patterns = {index: Streaming(*common, sinks, streams.to(_device(modules[index]))) for index in chosen}
    else:
        if top_p is None and top_k is None:
            selection["top_p"] = _RECOMMENDED_TOP_P
        selection = selection_keywords(config.num_attention_heads, method=method, block_size=common[0], **selection)
        patterns = {index: Selected(*common, selection, _device(modules[index])) for index in chosen}

    register()
    model.set_attn_implementation(NAME)
    if config._attn_implementation != NAME:
        raise ValueError(f"{type(model).__name__} has its own attention code, which transformers cannot replace")
    for index, pattern in patterns.items():
        setattr(modules[index], ATTRIBUTE, pattern)
    return SparsePrefill({index: (modules[index], pattern) for index, pattern in patterns.items()})


def _at_least(name: str, value: int, least: int) -> int:
    if not least <= (value := check_int(name, value)) < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, got {value}")
    return value


def _indices(name: str, values: Iterable[int], count: int) -> list[int]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of numbers, got {type(values).__name__}")
    indices = [check_int(f"each of {name}", value) for value in values]
    if not indices or not all(-count <= index < count for index in indices):
        raise ValueError(f"{name} must name some of the model's {count} {name}, from 0 to {count - 1}; got {indices}")
    return sorted({index % count for index in indices})


def _causal_layers(model: PreTrainedModel) -> dict[int, nn.Module]:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    found: dict[int, nn.Module] = {}
    for module in model.modules():
        if getattr(module, "is_causal", False) and isinstance(index := getattr(module, "layer_idx", None), int):
            if index in found:
                raise ValueError(f"{type(model).__name__} has several causal layers numbered {index}; pass one decoder")
            found[index] = module
    if not found:
        raise ValueError(f"{type(model).__name__} has no causal attention layer that sparsetile can run")
    return found


def _device(module: nn.Module) -> torch.device:
    """The CPU for a layer whose weights are offloaded."""
    return next((weight.device for weight in module.parameters() if not weight.is_meta), torch.device("cpu"))

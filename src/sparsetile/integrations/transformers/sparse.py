"""Turns sparse prefill on and off, and restores what it replaced."""

import functools
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel

from sparsetile.integrations._precision import Precision
from sparsetile.integrations._setting import SparseSetting, device_of, selection_keywords, wrappers_and_model
from sparsetile.integrations._settings_file import refuse_overruled
from sparsetile.integrations.transformers.architectures import NAME
from sparsetile.integrations.transformers.patterns import (
    ATTRIBUTE,
    PRECISIONS,
    Pattern,
    Selected,
    Streaming,
    this_thread,
)
from sparsetile.integrations.transformers.registration import register
from sparsetile.integrations.transformers.settings import PrefillSettings
from sparsetile.integrations.transformers.steps import DECODERS, Decoder
from sparsetile.integrations.transformers.visibility import DECODED_TOKENS
from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.runtime.scalars import check_flag, check_int

_METHODS = ("antidiagonal", "pooled", "streaming")
_RECOMMENDED_TOP_P = 0.98
LOCAL_TOKENS = 128
SHARED_ATTENTION = "shares its attention modules among its layers, so a layer cannot have a setting of its own"

Entry = Pattern | Precision | Decoder


class LayerSetting(SparseSetting):
    """Adds an entry to an attribute of some layers, and keeps the model on our attention while any setting remains."""

    def __init__(
        self,
        model: nn.Module,
        attribute: str,
        modules: dict[int, nn.Module],
        entries: Mapping[int, Entry],
        precisions: Iterable[Precision | None],
    ) -> None:
        tallies = {index: entry.tally for index, entry in entries.items()}
        super().__init__(tallies, [precision.tally for precision in precisions if precision is not None])
        self._model, self._attribute, self._modules, self._entries = model, attribute, modules, entries
        self._hooks: list[RemovableHandle] = []
        self._replaced = _switch(model, self._active())
        for index, entry in entries.items():
            entry.replaced = self._replaced
            setattr(modules[index], attribute, (*getattr(modules[index], attribute, ()), entry))

    def remove(self) -> None:
        """Give these layers back their earlier setting, and the model its attention if no other setting remains."""
        for hook in self._hooks:
            hook.remove()
        for index, entry in self._entries.items():
            module = self._modules[index]
            if others := tuple(other for other in getattr(module, self._attribute, ()) if other is not entry):
                setattr(module, self._attribute, others)
            elif hasattr(module, self._attribute):
                delattr(module, self._attribute)
        if not self._active():
            _restore(self._replaced)
        self._replaced = []

    def _active(self) -> list[Entry]:
        names = (ATTRIBUTE, PRECISIONS, DECODERS)
        return [entry for module in self._model.modules() for name in names for entry in vars(module).get(name, ())]


class SparsePrefill(LayerSetting):
    """What `sparse_prefill` returns. Its densities are shares of the causally visible blocks."""

    def __init__(self, chain: list[nn.Module], modules: dict[int, nn.Module], patterns: dict[int, Pattern]) -> None:
        super().__init__(chain[-1], ATTRIBUTE, modules, patterns, [pattern.precision for pattern in patterns.values()])
        self._hooks = _watch_labels(chain)


def sparse_prefill(
    model: nn.Module,
    method: str = "antidiagonal",
    *,
    top_p: float | Sequence[float] | Tensor | None = None,
    top_k: int | Sequence[int] | Tensor | None = None,
    stride: int | None = None,
    local_tokens: int | None = None,
    sink_tokens: int | None = None,
    heads: Iterable[int] | None = None,
    layers: Iterable[int] | None = None,
    block_size: int | tuple[int, int] = 128,
    min_tokens: int = 1024,
    precision: str | None = None,
    training: bool = False,
    settings: PrefillSettings | str | os.PathLike[str] | None = None,
) -> SparsePrefill:
    """Switch the model to sparsetile's attention, and make long prompts sparse. Decoding stays exact.

    A pass with `labels` or gradients, or in training mode, does not look ahead, so no loss depends on a later token.

    Args:
        model: A transformers model, perhaps wrapped by peft or `torch.compile`.
        method: "antidiagonal" or "pooled" select blocks for each prompt. "streaming" keeps a fixed window.
        top_p: With `top_k` and `stride`, as for `sparsetile.select_blocks`, but 0.98 if `top_k` is not given either.
        local_tokens: Every query sees this many latest tokens, its own included: 128 by default, 1024 when streaming.
        sink_tokens: A streaming head also sees this many first tokens: 128 by default.
        heads: The query heads that stream. The default is all.
        layers: The layers to make sparse; negative numbers count from the end. The default is all.
        block_size: The blocks that are selected, and in which the density is counted.
        min_tokens: A sequence with fewer keys, cached ones included and padding left out, stays exact.
        precision: Of the sparse calls, such as "int8". `set_precision` reaches the other calls too.
        training: Whether a model in training mode is sparse too. Gradients flow through the blocks that are kept.
        settings: What `calibrate` returned, or its file. It decides the method, the blocks and each head's `top_p`.
    """
    check_flag("training", training)
    if settings is not None:
        decided = {"top_p": top_p, "top_k": top_k, "stride": stride, "local_tokens": local_tokens}
        settings = _read_settings(settings, method, block_pair(block_size), decided)
        method, block_size = settings.method, settings.block_size
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {method!r}")
    selection: dict[str, Any] = {"top_p": top_p, "top_k": top_k, "stride": stride}
    streaming = {"sink_tokens": sink_tokens, "heads": heads}
    for name, value in (selection if method == "streaming" else streaming).items():
        if value is not None:
            raise ValueError(f"{name} has no meaning for method={method!r}")
    if local_tokens is None:
        local_tokens = 1024 if method == "streaming" else LOCAL_TOKENS
    min_tokens = _at_least("min_tokens", min_tokens, DECODED_TOKENS + 1)
    common = block_pair(block_size), min_tokens, _at_least("local_tokens", local_tokens, 1)
    chain = chain_of(model)
    inner = chain[-1]
    modules = causal_layers(inner)
    config: Any = inner.config.get_text_config(decoder=True)
    chosen = choose_layers(inner, modules, layers)
    counts = {index: _head_count(module, config) for index, module in modules.items()}

    patterns: dict[int, Pattern]
    if method == "streaming":
        sinks = _at_least("sink_tokens", 128 if sink_tokens is None else sink_tokens, 0)
        named = list(heads) if isinstance(heads, Iterable) else heads
        patterns = {i: Streaming(*common, device_of(modules[i]), sinks, _streams(named, counts[i])) for i in chosen}
    elif settings is not None:
        settings._check_fits(config, counts)
        shares = {index: row for index in chosen if (row := settings.top_p[index]) is not None}
        selection = {"method": method, "block_size": block_size}
        patterns = {i: Selected(*common, device_of(modules[i]), selection | {"top_p": p}) for i, p in shares.items()}
    else:
        if top_p is None and top_k is None:
            selection["top_p"] = _RECOMMENDED_TOP_P
        sparse = [index for index in chosen if _may_be_sparse(modules[index], min_tokens)] or chosen
        checked = functools.partial(selection_keywords, method=method, block_size=common[0], **selection)
        selection, *_ = map(checked, {counts[index] for index in sparse})
        patterns = {index: Selected(*common, device_of(modules[index]), selection) for index in chosen}
    for index, pattern in patterns.items():
        pattern.trains = training
        if precision is not None:
            pattern.precision = Precision(precision, device_of(modules[index]))
    return SparsePrefill(chain, modules, patterns)


def _head_count(module: Any, config: Any) -> int:
    """In some models each layer has its own."""
    return module.num_heads if hasattr(module, "num_heads") else config.num_attention_heads


def _may_be_sparse(module: Any, min_tokens: int) -> bool:
    """A call stays exact if the layer's window is shorter than its keys."""
    window = getattr(module, "sliding_window", None)
    return not isinstance(window, int) or window >= min_tokens


def _streams(heads: Iterable[int] | None, count: int) -> Tensor:
    streams = torch.full((count,), heads is None)
    if heads is not None:
        streams[_indices("heads", heads, count)] = True
    return streams


def _read_settings(settings: Any, method: str, block_size: tuple[int, int], others: dict[str, Any]) -> PrefillSettings:
    """Refuses the arguments that the settings would overrule."""
    settings = PrefillSettings._read(settings, "calibrate")
    given = [name for name, value in others.items() if value is not None]
    given += ["method"] * (method not in (_METHODS[0], settings.method))
    given += ["block_size"] * (block_size not in ((128, 128), settings.block_size))
    refuse_overruled(given)
    return settings


def chain_of(model: nn.Module) -> list[Any]:
    """A transformers model's wrappers, and last the model."""
    chain = wrappers_and_model(model)
    if not isinstance(chain[-1], PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(chain[-1]).__name__}")
    return chain


def _configs(model: nn.Module) -> list[Any]:
    found = {id(part.config): part.config for part in model.modules() if isinstance(part, PreTrainedModel)}
    waiting = list(found.values())
    while waiting:
        config = waiting.pop()
        found[id(config)] = config
        waiting += [sub for name in config.sub_configs if isinstance(sub := getattr(config, name), PreTrainedConfig)]
    return list(found.values())


def _switch(model: Any, earlier: list[Entry]) -> list[tuple[Any, str | None]]:
    """Puts the model on our attention. Returns what the last of its settings to be removed must restore."""
    replaced = [
        (config, config._attn_implementation) for config in _configs(model) if config._attn_implementation != NAME
    ]
    register()
    model.set_attn_implementation(NAME)
    if model.config.get_text_config(decoder=True)._attn_implementation != NAME:
        _restore(replaced)
        raise ValueError(f"{type(model).__name__} has its own attention code, which transformers cannot replace")
    inherited = [entry for pattern in earlier for entry in pattern.replaced]
    return list({id(entry[0]): entry for entry in (*inherited, *replaced)}.values())


def _restore(replaced: list[tuple[Any, str | None]]) -> None:
    for config, implementation in replaced:
        if config._attn_implementation == NAME:  # Otherwise the user has chosen again since.
            config._attn_implementation = {"": implementation}  # A plain name would reach its sub-configurations too.


def _watch_labels(chain: list[nn.Module]) -> list[RemovableHandle]:
    """Lets passes without labels or gradients look ahead. peft calls `forward` itself, past the model's hooks."""
    hooks = []
    if "labels" in inspect.signature(chain[-1].forward).parameters:  # Otherwise an outer model may be given some.
        for module in chain:
            if not hasattr(module, "_orig_mod"):  # The compiler's wrapper calls the next one, hooks and all.
                names = list(inspect.signature(module.forward).parameters)
                before = functools.partial(_before_pass, names.index("labels") if "labels" in names else None)
                hooks.append(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.append(module.register_forward_hook(_after_pass, always_call=True))
    return hooks


def _before_pass(position: int | None, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    labels = arguments[position] if position is not None and position < len(arguments) else keywords.get("labels")
    scores = labels is not None or keywords.get("shift_labels") is not None
    this_thread.forward_pass.lookahead = not scores and not torch.is_grad_enabled()  # Evaluation mode trains too.


def _after_pass(*_: Any) -> None:
    this_thread.forward_pass.lookahead = False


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


def choose_layers(model: Any, modules: dict[int, nn.Module], layers: Iterable[int] | None) -> list[int]:
    """Those of the `causal_layers` that the argument names."""
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    chosen = list(modules) if layers is None else _indices("layers", layers, count)
    if missing := [index for index in chosen if index not in modules]:
        raise ValueError(f"layers {missing} have no causal attention; those that do are {list(modules)}")
    return chosen


def causal_layers(model: PreTrainedModel) -> dict[int, nn.Module]:
    found: dict[int, nn.Module] = {}
    for module in model.modules():
        if getattr(module, "is_causal", False) and isinstance(index := getattr(module, "layer_idx", None), int):
            if index in found and index < 0:
                raise ValueError(f"{type(model).__name__} {SHARED_ATTENTION}")
            if index in found:
                raise ValueError(f"{type(model).__name__} has several causal layers numbered {index}; pass one decoder")
            found[index] = module
    if not found:
        raise ValueError(f"{type(model).__name__} has no causal attention layer that sparsetile can run")
    return found

"""`sparse_attention`, `dense_attention` and their handle."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from sparsetile.integrations._setting import SparseSetting, selection_keywords, wrappers_and_model
from sparsetile.integrations._settings_file import refuse_overruled
from sparsetile.integrations.diffusers.adapter import Adapter
from sparsetile.integrations.diffusers.installation import Installation, attention_layers
from sparsetile.integrations.diffusers.layout import Pattern
from sparsetile.integrations.diffusers.models import ADAPTERS, adapter_for
from sparsetile.integrations.diffusers.settings import DiffusionSettings
from sparsetile.integrations.diffusers.tiles import reach_of
from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.runtime.scalars import check_finite, check_int

_METHODS = ("antidiagonal", "pooled", "window")
_TIMESTEPS = 1000


class SparseAttention(SparseSetting):
    """What `sparse_attention` and `dense_attention` return. A second transformer's layers count on from the first's."""

    def __init__(self, installations: list[Installation]) -> None:
        layers = [layer for installation in installations for layer in installation.layers]
        precisions = [layer.precision.tally for layer in layers]
        sparse = {index: layer.tally for index, layer in enumerate(layers) if layer.pattern is not None}
        super().__init__(sparse or dict(enumerate(precisions)), precisions)
        self._installations = installations
        for installation in installations:
            installation.push()

    def remove(self) -> None:
        """Give each transformer back its earlier setting, or else its own attention."""
        for installation in self._installations:
            installation.remove()


def sparse_attention(
    transformer: Any,
    method: str = "antidiagonal",
    *,
    window: Sequence[int | None] | None = None,
    top_p: float | Sequence[float] | Tensor | None = None,
    top_k: int | None = None,
    stride: int | None = None,
    layers: Iterable[int] | None = None,
    dense_above: float | None = None,
    block_size: int = 128,
    precision: str | None = None,
    settings: DiffusionSettings | str | os.PathLike[str] | None = None,
) -> SparseAttention:
    """Make self-attention over a video or image block-sparse. Text stays dense, and an earlier setting waits.

    Args:
        transformer: That of Wan, HunyuanVideo, CogVideoX, LTX-Video, Flux or Qwen-Image, perhaps wrapped by peft or
            `torch.compile`. A pipeline stands for all of its transformers.
        method: "antidiagonal" or "pooled" select blocks in every call. "window" keeps the window alone.
        window: How many `(frames, rows, columns)` of tokens a token sees at least, to either side; None is the whole
            axis. With selection, these blocks are kept as well. An image model's frames are its images.
        top_p: With `top_k` and `stride`, as for `sparsetile.select_blocks`.
        layers: The layers to make sparse; negative numbers count from the end. The default is all.
        dense_above: Steps with a higher timestep keep every block. The scheduler's timesteps fall from 1000 to 0.
        block_size: Tokens in a block: 16, 32 or a multiple of 64.
        precision: Of all self-attention, in dense layers and steps too. With "int8", training keeps the model's own.
        settings: What `calibrate` returned, or its file. It decides the method, the blocks, the window and `top_p`.
    """
    models, options = transformers_of(transformer), {"top_p": top_p, "top_k": top_k, "stride": stride}
    if settings is not None:
        settings = _read_settings(settings, method, block_size, window, options)
        method, block_size, window = settings.method, settings.block_size, settings.window
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {method!r}")
    if method == "window" and window is None:
        raise ValueError("method='window' needs window=(frames, rows, columns)")
    block_size = block_pair(check_int("block_size", block_size))[0]
    if method == "window" and (given := [name for name, value in options.items() if value is not None]):
        raise ValueError(f"{' and '.join(given)} would have no effect with method='window'")
    if dense_above is not None and not 1 < (dense_above := check_finite("dense_above", dense_above)) <= _TIMESTEPS:
        raise ValueError(
            f"dense_above is a timestep, not a share of the steps. The timesteps fall from {_TIMESTEPS} to 0, so it "
            f"must be above 1 and at most {_TIMESTEPS}; got {dense_above:g}"
        )
    reach = None if window is None else reach_of(window)
    layers = list(layers) if isinstance(layers, Iterable) else layers  # An iterator must serve each transformer.
    adapters = [_adapter(model) for model in models]
    if settings is not None:
        settings._check_fits(models)
    installations = []
    for index, (model, adapter) in enumerate(zip(models, adapters, strict=True)):
        selection = None
        if method != "window":
            heads = model.config.num_attention_heads
            selection = selection_keywords(heads, method=method, block_size=block_size, **options)
        boundaries, tables = ((), ()) if settings is None else (settings.boundaries[index], settings.top_p[index])
        pattern, modules = Pattern(reach, block_size, dense_above, selection, boundaries), adapter.layers(model)
        patterns = [pattern if chosen else None for chosen in _layers(layers, len(modules))]
        installations.append(Installation(model, adapter, modules, patterns, precision, tables))
    return SparseAttention(installations)


def dense_attention(transformer: Any, precision: str | None = None) -> SparseAttention:
    """Run a model's attention on sparsetile with every block kept, in `precision`, such as "int8".

    It takes what `sparse_attention` takes, and any other model or pipeline that uses diffusers' attention dispatcher.
    The handle's exact calls are those that kept the model's own precision, as training does.
    """
    installations = []
    for model in transformers_of(transformer):
        adapter = adapter_for(model)
        modules = attention_layers(model, adapter)
        installations.append(Installation(model, adapter, modules, [None] * len(modules), precision))
    return SparseAttention(installations)


def transformers_of(given: Any) -> list[Any]:
    """The model inside its wrappers, or those of a pipeline."""
    if isinstance(given, nn.Module):
        return [wrappers_and_model(given)[-1]]
    parts = sorted(getattr(given, "__dict__", {}).items())
    models = [part for name, part in parts if "transformer" in name and isinstance(part, nn.Module)]
    if not models:
        raise TypeError(
            f"transformer must be a diffusers model, or a pipeline that has a transformer; got {type(given).__name__}"
        )
    return list(dict.fromkeys(wrappers_and_model(model)[-1] for model in models))


def _adapter(model: nn.Module) -> Adapter:
    if (adapter := adapter_for(model)) is None:
        raise TypeError(
            f"sparse_attention does not know where the tokens of {type(model).__name__} lie. It takes "
            f"{', '.join(name for known in ADAPTERS for name in known.models)}; dense_attention takes more models"
        )
    return adapter


def _read_settings(
    settings: Any, method: str, block_size: int, window: Any, others: dict[str, Any]
) -> DiffusionSettings:
    """Refuses the arguments that the settings would overrule."""
    settings = DiffusionSettings._read(settings, "diffusers' calibrate")
    agree = {name: value is None for name, value in others.items()}
    agree |= {
        "method": method in (_METHODS[0], settings.method),
        "block_size": block_size in (128, settings.block_size),
    }
    agree["window"] = window is None or reach_of(window) == (settings.window and reach_of(settings.window))
    refuse_overruled([name for name, agrees in agree.items() if not agrees])
    return settings


def _layers(layers: Iterable[int] | None, count: int) -> list[bool]:
    if layers is None:
        return [True] * count
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list or range of layer numbers, got {type(layers).__name__}")
    chosen = [False] * count
    for layer in layers:
        if not -count <= (index := check_int("each entry of layers", layer)) < count:
            raise ValueError(f"layers must be from {-count} to {count - 1}, got {index}")
        chosen[index] = True
    return chosen

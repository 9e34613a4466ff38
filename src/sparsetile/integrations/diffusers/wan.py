"""Installs the processor on a Wan transformer, and takes it off again."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from sparsetile.integrations._setting import SparseSetting, device_of, selection_keywords, wrappers_and_model
from sparsetile.integrations.diffusers.layout import LayoutHooks
from sparsetile.integrations.diffusers.processor import WanProcessor
from sparsetile.integrations.diffusers.tiles import Reach
from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.runtime.scalars import check_count, check_finite, check_int

_METHODS = ("antidiagonal", "pooled", "window")
_ATTRIBUTE = "_sparsetile_settings"
"""Of a transformer: its settings, oldest first. Only the last one is installed."""

_TIMESTEPS = 1000
_WHOLE_AXIS = 2**30


class SparseAttention(SparseSetting):
    """What `sparse_attention` and `dense_attention` return."""

    def __init__(self, transformer: Any, processors: list[WanProcessor], hooks: LayoutHooks) -> None:
        precisions = [processor.precision.tally for processor in processors]
        sparse = {index: processor.tally for index, processor in enumerate(processors) if processor.sparse}
        super().__init__(sparse or dict(enumerate(precisions)), precisions)
        self._transformer, self._processors, self._layout = transformer, processors, hooks
        earlier = getattr(transformer, _ATTRIBUTE, ())
        if earlier:
            earlier[-1]._uninstall()
        self._install()
        setattr(transformer, _ATTRIBUTE, (*earlier, self))

    def remove(self) -> None:
        """Give the transformer back its earlier setting, or else its own processors."""
        settings = getattr(self._transformer, _ATTRIBUTE, ())
        others = tuple(setting for setting in settings if setting is not self)
        if settings and settings[-1] is self:
            self._uninstall()
            if others:
                others[-1]._install()
        if others:
            setattr(self._transformer, _ATTRIBUTE, others)
        elif settings:
            delattr(self._transformer, _ATTRIBUTE)

    def _install(self) -> None:
        transformer, layout = self._transformer, self._layout
        self._hooks = [transformer.rope.register_forward_hook(layout.after_rope)]
        if layout.dense_above is not None:
            self._hooks.append(transformer.condition_embedder.register_forward_pre_hook(layout.before_time_embedding))
        blocks = list(enumerate(transformer.blocks))
        if hasattr(transformer, "vace_blocks"):  # A control block goes with the layer that it feeds.
            blocks += zip(transformer.config.vace_layers, transformer.vace_blocks, strict=True)
        self._originals = [(block.attn1, block.attn1.processor) for _, block in blocks]
        for index, block in blocks:
            block.attn1.set_processor(self._processors[index])

    def _uninstall(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for attention, original in self._originals:
            if isinstance(attention.processor, WanProcessor):
                attention.set_processor(original)


def sparse_attention(
    transformer: nn.Module,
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
) -> SparseAttention:
    """Make a Wan transformer's self-attention block-sparse. Cross-attention stays, and an earlier setting waits.

    Args:
        transformer: A Wan transformer, perhaps wrapped by peft or `torch.compile`.
        method: "antidiagonal" or "pooled" select blocks in every call. "window" keeps the window alone.
        window: How many `(frames, rows, columns)` of tokens a token sees at least, to either side; None is the whole
            axis. With selection, these blocks are kept as well.
        top_p: With `top_k` and `stride`, as for `sparsetile.select_blocks`.
        layers: The layers to make sparse; negative numbers count from the end. The default is all.
        dense_above: Steps with a higher timestep keep every block. Wan's timesteps fall from 1000 to 0.
        block_size: Tokens in a block: 16, 32 or a multiple of 64.
        precision: Of all self-attention, in dense layers and steps too. With "int8", training keeps the model's own.
    """
    model = _wan_transformer(transformer)
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {method!r}")
    if method == "window" and window is None:
        raise ValueError("method='window' needs window=(frames, rows, columns)")
    block_size = block_pair(check_int("block_size", block_size))[0]
    options, selection = {"top_p": top_p, "top_k": top_k, "stride": stride}, None
    if method != "window":
        selection = selection_keywords(
            model.config.num_attention_heads, method=method, block_size=block_size, **options
        )
    elif given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"{' and '.join(given)} would have no effect with method='window'")
    chosen = _layers(layers, len(model.blocks))
    if dense_above is not None and not 1 < (dense_above := check_finite("dense_above", dense_above)) <= _TIMESTEPS:
        raise ValueError(
            f"dense_above is a timestep, not a share of the steps. Wan's timesteps fall from {_TIMESTEPS} to 0, so it "
            f"must be above 1 and at most {_TIMESTEPS}; got {dense_above:g}"
        )
    hooks = LayoutHooks(None if window is None else _reach(window), block_size, dense_above)
    processors = [
        WanProcessor(sparse, block_size, selection, precision, device_of(block))
        for sparse, block in zip(chosen, model.blocks, strict=True)
    ]
    return SparseAttention(model, processors, hooks)


def dense_attention(transformer: nn.Module, precision: str | None = None) -> SparseAttention:
    """Run a Wan transformer's self-attention on sparsetile with every block kept, in `precision`, such as "int8".

    The handle's exact calls are those that kept the model's own precision, as training does.
    """
    return sparse_attention(transformer, layers=(), precision=precision)


def _wan_transformer(transformer: nn.Module) -> Any:
    from diffusers import WanTransformer3DModel, WanVACETransformer3DModel

    model = wrappers_and_model(transformer)[-1]
    if not isinstance(model, (WanTransformer3DModel, WanVACETransformer3DModel)):
        raise TypeError(
            "transformer must be a WanTransformer3DModel or WanVACETransformer3DModel, such as pipeline.transformer; "
            f"got {type(model).__name__}"
        )
    return model


def _reach(window: Sequence[int | None]) -> Reach:
    if not isinstance(window, (tuple, list)) or len(window) != 3:
        raise TypeError(f"window must be (frames, rows, columns), each an int or None; got {window!r}")
    frames, rows, columns = (
        _WHOLE_AXIS if size is None else min(check_count("each size in window", size), _WHOLE_AXIS) for size in window
    )
    return frames, rows, columns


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

"""Runs a model's own attention processor, and takes over its call of `scaled_dot_product_attention`.

Projections, norms, rotary embeddings, adapters and the exchange between processes thus stay diffusers' own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from sparsetile.integrations.diffusers import parallel
from sparsetile.integrations.diffusers.adapter import Adapter, Arguments
from sparsetile.integrations.diffusers.attention import OWN_ATTENTION, UNSUPPORTED, Layer, Shares
from sparsetile.integrations.diffusers.layout import Layout, by_name, parameter_names, split_rotary
from sparsetile.ops.attention.arguments import MAX_HEAD_DIM
from sparsetile.runtime import private

_SDPA_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Route(NamedTuple):
    """An attention module holds one as `sparsetile_route` while a setting is installed."""

    layer: Layer
    adapter: Adapter | None
    has_layout: bool  # The dense layers of a sparse setting get one too.
    shares: Shares | None
    knows_processor: bool = False  # It is one of the adapter's `processors`.


def class_of(processor: Any) -> Any:
    """A twin counts as the processor that it stands for."""
    return type(processor).__base__ if hasattr(processor, "sparsetile_names") else type(processor)


def twin_of(processor: Any) -> Any:
    """A processor that follows its module's route. It shares all attributes with `processor`.

    So weights, `isinstance` and the keywords that diffusers finds in the signature stay the same, and whatever is set
    on the twin is still there when the processor comes back.
    """
    return _sharing(_empty_twin(class_of(processor)), processor)


def original_of(processor: Any) -> Any:
    """diffusers makes new processors of the class that it finds on a module, so a twin may have come from none."""
    base = class_of(processor)
    return processor if base is type(processor) else _sharing(object.__new__(base), processor)


def _sharing(empty: Any, processor: Any) -> Any:
    object.__setattr__(empty, "__dict__", processor.__dict__)
    return empty


def _empty_twin(base: type) -> Any:
    return object.__new__(_twin_class(base))


@functools.cache
def _twin_class(base: Any) -> type:
    from diffusers.models.attention_dispatch import AttentionBackendName

    own = base.__call__

    @functools.wraps(own)
    def call(self: Any, attn: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(attn, "sparsetile_route", None) is None:
            return own(self, attn, *arguments, **keywords)
        return _follow_route(own, self, attn, arguments, keywords)

    def choose_backend(self: Any, backend: Any) -> None:
        self.__dict__["_attention_backend"] = backend

    members = {
        "__call__": call,
        "__reduce_ex__": lambda self, _: (_empty_twin, (base,), self.__dict__),
        "_attention_backend": property(lambda _: AttentionBackendName.NATIVE, choose_backend),  # which calls SDPA
        "sparsetile_names": parameter_names(own)[1:],
    }
    return type(f"Sparsetile{base.__name__}", (base,), members)


def _follow_route(
    own: Callable[..., Any], processor: Any, module: Any, arguments: tuple[Any, ...], keywords: Arguments
) -> Any:
    layer, adapter, has_layout, _, knows_processor = module.sparsetile_route
    context, layout, ordered = parallel.context_of(processor), None, None
    parallel.check_context(layer.name, context)
    inputs = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
    replayed = context is not None and torch.is_grad_enabled()
    replayed = replayed and any(x.requires_grad for x in (*inputs, *module.parameters()))
    if knows_processor:
        arguments, keywords = (), by_name(processor.sparsetile_names, arguments, keywords)
        if has_layout:
            keywords[adapter.rotary], layout = split_rotary(layer.name, keywords.get(adapter.rotary))
    elif has_layout:
        place = adapter.place_of_rotary(layer.name, class_of(processor))
        rotary, layout = split_rotary(layer.name, arguments[place])
        arguments = (*arguments[:place], rotary, *arguments[place + 1 :])
    if layer.pattern is None:
        layout = None
    elif replayed:
        raise ValueError(
            f"{layer.name} is sparse and records gradients under context parallelism, whose backward pass in diffusers "
            "is dense; use torch.no_grad(), or dense_attention"
        )
    elif knows_processor and context is None and layout is not None:
        is_whole = keywords["hidden_states"].shape[1] == layout.order.shape[0]
        ordered = adapter.reordered(keywords, layout.order) if is_whole else None

    takeover, keywords = _Takeover(module, layout, ordered is not None, replayed), ordered or keywords
    if knows_processor and not torch.compiler.is_compiling():  # The compiler fuses the processor's own code.
        module, keywords = adapter.fused(module, keywords)
    out = takeover.run(own, (processor, module, *arguments), keywords)
    if not takeover.calls and layout is not None and knows_processor:
        raise ValueError(
            f"{layer.name} did not attend over the {layout.order.shape[0]} tokens that its transformer was given; "
            "context parallelism must split both the text and the picture, in a processor that supports it"
        )
    if not takeover.calls and inputs:
        for tally in (layer.tally, layer.precision.tally):
            tally.add_exact(OWN_ATTENTION, inputs[0])
    return out if ordered is None or layout is None else out.index_select(1, layout.inverse)


class _Takeover(TorchFunctionMode):
    """For one call of a processor, in its thread alone."""

    def __init__(self, module: Any, layout: Layout | None, is_ordered: bool, replayed: bool) -> None:
        super().__init__()
        self.module, self.layout, self.is_ordered, self.replayed = module, layout, is_ordered, replayed
        self.calls = 0

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Arguments) -> Any:
        def inside() -> Any:
            with self:
                return function(*arguments, **keywords)

        if not torch.compiler.is_compiling():
            return inside()
        # In a checkpoint the compiler refuses to enter a mode, as a side effect, although leaving it undoes that.
        return private.compile_despite_side_effects(inside)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # PyTorch 2.11 cannot compile this method's Python code inside a mode.
            return torch.unflatten(*args, **kwargs)
        out = self._attend(by_name(_SDPA_NAMES, args, kwargs)) if func is scaled_dot_product_attention else None
        return func(*args, **kwargs) if out is None else out

    def _attend(self, given: Arguments) -> Tensor | None:
        """None leaves the call to PyTorch."""
        (layer, adapter, *_, knows_processor), layout = self.module.sparsetile_route, self.layout
        q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
        causal = bool(given.get("is_causal"))
        tokens = q.shape[-2] if layout is None else layout.order.shape[0]
        if adapter is not None and not q.shape[-2] == k.shape[-2] == tokens:  # such as an IP-Adapter's cross-attention
            return None
        if layout is not None and not knows_processor and (causal or not _is_supported(q, k, v, causal)):
            return None
        self.calls += 1
        if layout is None and not _is_supported(q, k, v, causal):
            layer.precision.tally.add_exact(UNSUPPORTED, q)
            return None
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
        options = {"bias": mask, "causal": causal, "scale": given.get("scale"), "dropout": given.get("dropout_p", 0.0)}
        if layout is None:
            return layer.attend(self.module, q, k, v, options, not causal, self.replayed).transpose(1, 2)
        if mask is not None:
            context = parallel.context_of(self.module.processor)
            parallel.check_mask(layer.name, layout.picture, tokens - layout.picture, context)
            for dim in (2, 3):
                mask = mask if mask.shape[dim] == 1 else mask.index_select(dim, layout.order)
        if not self.is_ordered:
            q, k, v = (x.index_select(1, layout.order) for x in (q, k, v))
        out = layer.attend_sparsely(self.module, q, k, v, {**options, "bias": mask}, adapter.masks_only_text, layout)
        return (out if self.is_ordered else out.index_select(1, layout.inverse)).transpose(1, 2)


def _is_supported(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    """SDPA broadcasts more, and its causal diagonal starts at the top left where ours ends at the bottom right."""
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:2] != v.shape[:2]:
        return False
    fits = q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0 and max(q.shape[3], v.shape[3]) <= MAX_HEAD_DIM
    return fits and (not causal or q.shape[2] == k.shape[2])

"""Sets the precision of a model's attention, in dense layers too."""

import inspect

from torch import nn

from sparsetile.integrations._precision import Precision
from sparsetile.integrations._setting import device_of
from sparsetile.integrations.transformers.patterns import DECODING, OVERRIDDEN, PRECISIONS
from sparsetile.integrations.transformers.sparse import LayerSetting, chain_of


class AttentionPrecision(LayerSetting):
    """What `set_precision` returns. Its exact calls are those that kept the model's own precision."""


def set_precision(model: nn.Module, precision: str | None) -> AttentionPrecision:
    """Switch the model to sparsetile's attention, and run every attention layer in `precision`.

    With "int8", decoding steps, training and calls that record gradients keep the model's own precision.

    Args:
        model: A transformers model, perhaps wrapped by peft or `torch.compile`.
        precision: As for `sparsetile.attention`. None suspends an earlier setting.
    """
    inner = chain_of(model)[-1]
    layers = dict(enumerate(filter(_attends, inner.modules())))
    if not layers:
        raise ValueError(f"{type(inner).__name__} has no attention layer that sparsetile can run")
    entries = {index: Precision(precision, device_of(layer), (DECODING, OVERRIDDEN)) for index, layer in layers.items()}
    return AttentionPrecision(inner, PRECISIONS, layers, entries, entries.values())


def _attends(module: nn.Module) -> bool:
    """Whether the module looks up an attention function. Not every such layer says whether it is causal."""
    methods = (inspect.unwrap(f) for base in type(module).__mro__ for f in vars(base).values() if inspect.isfunction(f))
    names = (method.__code__.co_names for method in methods if inspect.isfunction(method))
    return hasattr(module, "is_causal") or (
        not hasattr(module, "set_attn_implementation") and any("ALL_ATTENTION_FUNCTIONS" in used for used in names)
    )

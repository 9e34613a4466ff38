"""Recognises an eager call that repeats an earlier one, so that it need not be checked and planned again.

A model makes the same call in every layer, and at small sizes working it out takes longer than running it.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch

from sparsetile.runtime.backends import settings
from sparsetile.runtime.checks import is_plain

_IMMUTABLE = frozenset((int, float, bool, str, type(None), torch.dtype, torch.Size))
_MOST_PLANS = 1024

P = TypeVar("P")


def repeat_key(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Hashable | None:
    """Equal for calls that differ only in their tensors' addresses and contents. The arguments may be unchecked.

    None for a call that is traced or cast, or whose first tensor is not on a GPU.
    """
    if not is_plain(*tensors) or tensors[0] is None or not tensors[0].is_cuda or torch._C._is_any_autocast_enabled():
        return None
    kinds = tuple(map(type, scalars))  # 1, 1.0 and True are equal as keys, but not as arguments.
    if not _IMMUTABLE.issuperset(kinds):
        return None
    try:
        forms = [t is None or (t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors]
    except RuntimeError:  # Nested tensors have no shape, and some sparse ones no strides.
        return None
    return scalars, kinds, settings(), *forms


def remember(plans: dict[Hashable, P], key: Hashable, plan: P) -> P:
    """Bounds the memory that ever new shapes take."""
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan

"""Registers operators as `torch.ops.sparsetile.*`, where compilers, tracers and tensor subclasses can see them."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("sparsetile", "FRAGMENT")


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Returns the operator. `run` serves every device, and `fake` gives empty results of the right form."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsetile::{name}", fake, lib=_library)
    return getattr(torch.ops.sparsetile, name).default


def register_backward(
    operator: Any, differentiate: Callable[..., Any], save: Callable[..., None] | None = None
) -> None:
    torch.library.register_autograd(operator, differentiate, setup_context=save, lib=_library)

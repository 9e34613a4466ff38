"""Which back end runs a call."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from sparsetile.runtime import environment

NAMES = ("hopper", "portable", "torch")

_logger = logging.getLogger("sparsetile")
_reported: set[tuple[str, str, str]] = set()

C = TypeVar("C")
P = TypeVar("P")


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name = ""


_forced = _Forced()


def _check_name(source: str, name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}; got {name!r}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force the back end `"hopper"`, `"portable"` or `"torch"` in this thread. A call it cannot run then raises.

    Backward passes that start inside stay on this thread, so that a checkpointed forward pass is forced again.
    """
    previous, _forced.name = _forced.name, _check_name("the back end", name)
    try:
        with nullcontext() if torch.compiler.is_compiling() else torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _forced.name = previous


def forced_backend() -> str:
    """The back end that `use_backend` or SPARSETILE_BACKEND forces, or ""."""
    if _forced.name:
        return _forced.name
    name = environment.read("SPARSETILE_BACKEND")
    return name and _check_name("SPARSETILE_BACKEND", name)


class OtherDevice(str):
    """A refusal that holds for every call on the device, and so is no reason for a call to be slow."""


class OutOfScope(OtherDevice):
    """A refusal by a back end that is only for some forms of its operation. Others run as usual, forced or not."""


def choose(
    operation: str, planners: Mapping[str, Callable[[C], P | str]], spec: C, forced: str
) -> tuple[str, P, str | None]:
    """The first back end that plans `spec`, or the forced one if the operation has it; its plan; and why no faster one.

    `planners` lists the operation's back ends, fastest first. Each returns a plan, or the feature that it lacks.
    """
    reasons = []
    for name, planner in planners.items():
        if forced in planners and name != forced:
            reasons.append(f"{forced} was forced")
            continue
        plan = planner(spec)
        if not isinstance(plan, str):
            return name, plan, "; ".join(dict.fromkeys(reasons)) or None
        if name == forced and isinstance(plan, OutOfScope):
            return choose(operation, {other: planners[other] for other in planners if other != name}, spec, forced)
        if name == forced:
            raise ValueError(f"{operation}: the {forced} back end was forced, but does not support {plan}")
        if not isinstance(plan, OtherDevice):
            reasons.append(f"{name} does not support {plan}")
        if _logger.isEnabledFor(logging.INFO) and (operation, name, plan) not in _reported:
            _reported.add((operation, name, plan))
            _logger.info("%s: passed over the %s back end, which does not support %s", operation, name, plan)
    raise ValueError(f"{operation}: no back end supports {plan}")

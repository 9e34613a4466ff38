"""The environment variables that may change between calls."""

import os
import sys

from torch.compiler import is_dynamo_compiling

_KEYS = {
    name: os.environ.encodekey(name)
    for name in ("SPARSETILE_ATTENTION_PRECISION", "SPARSETILE_BACKEND", "SPARSETILE_CHECK")
}
_SET = os.environ._data  # type: ignore[attr-defined]  # `os.environ.get` takes several times as long to find nothing.
_module = sys.modules[__name__]


def read(name: str) -> str:
    """The variable's value, or "". A compiled function follows it too."""
    if is_dynamo_compiling():
        # torch.compile reads a module's attribute again before each call, but puts no guard on an unset variable.
        return getattr(_module, name)
    return os.environ[name] if _KEYS[name] in _SET else ""


def __getattr__(name: str) -> str:
    if name not in _KEYS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return os.environ.get(name, "")

"""The environment variables that may change between calls: `environment.SPARSETILE_BACKEND` is its value, or "".

They are attributes so that a compiled function follows them. torch.compile reads a module's attribute again before
each call, but puts no guard on `os.environ.get` of a variable that is unset.
"""

import os

_KEYS = {
    name: os.environ.encodekey(name)
    for name in ("SPARSETILE_ATTENTION_PRECISION", "SPARSETILE_BACKEND", "SPARSETILE_CHECK")
}
_SET = os.environ._data  # type: ignore[attr-defined]  # `os.environ.get` takes several times as long to find nothing.


def __getattr__(name: str) -> str:
    if name not in _KEYS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return os.environ.get(name, "") if _KEYS[name] in _SET else ""


def snapshot() -> tuple[object, ...]:
    """Changes when any of the variables does. For eager code, where it is far quicker than reading them."""
    return tuple(map(_SET.get, _KEYS.values()))

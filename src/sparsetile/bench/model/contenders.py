"""The kinds of attention that race, each on a twin of the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sparsetile.bench.model.prompts import BLOCK
from sparsetile.integrations.transformers import PrefillSettings, set_precision, sparse_prefill
from sparsetile.integrations.transformers.sparse import LayerSetting

DEFAULT, EXACT = "default", "exact"
CALIBRATED = ("calibrated", "calibrated, 8 bits")
MIN_TOKENS = 256
"""Below the start of every window."""

Switch = Callable[[Any], LayerSetting | None]
"""Puts a model on one kind of attention."""

_DENSE: dict[str, Switch] = {
    DEFAULT: lambda model: None,
    EXACT: partial(set_precision, precision=None),
    "8 bits": partial(set_precision, precision="int8"),
}


def blocks_per_row(tokens: int, density: float) -> int:
    """The smallest `top_k` that keeps at least this share of the causal blocks."""
    seen = range(1, (tokens + BLOCK - 1) // BLOCK + 1)
    return next(k for k in seen if sum(min(k, count) for count in seen) >= density * sum(seen))


def _in_both_precisions(names: tuple[str, str], **options: Any) -> dict[str, Switch]:
    sparse = partial(sparse_prefill, min_tokens=MIN_TOKENS, **options)
    return {names[0]: sparse, names[1]: partial(sparse, precision="int8")}


def uncalibrated() -> dict[str, Switch]:
    return _DENSE | {"sparse": partial(sparse_prefill, min_tokens=MIN_TOKENS)}


def calibrated(settings: PrefillSettings) -> dict[str, Switch]:
    return _in_both_precisions(CALIBRATED, settings=settings)


def at_density(tokens: int, density: float, method: str) -> dict[str, Switch]:
    """Random weights attend evenly, so that a `top_p` would keep nearly every block."""
    top_k = blocks_per_row(tokens, density)
    return _DENSE | _in_both_precisions(("sparse", "sparse, 8 bits"), method=method, top_k=top_k, local_tokens=1)

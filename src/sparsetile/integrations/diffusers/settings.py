"""What `calibrate` finds, and its file."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sparsetile.integrations._settings_file import SettingsFile
from sparsetile.integrations.diffusers.models import adapter_for
from sparsetile.integrations.diffusers.tiles import reach_of
from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.ops.attention.selection.call import check_method, check_share
from sparsetile.runtime.scalars import check_finite, check_int

Table = tuple[tuple[float, ...], ...]
"""One attention module's `top_p`: a row for each range of timesteps, with a value for each head."""


@dataclass(frozen=True, repr=False)
class DiffusionSettings(SettingsFile):
    """A `top_p` for each head and each range of timesteps. `sparse_attention` takes it as `settings`."""

    _FORMAT, _VERSION, _NAME = "sparsetile-diffusion-settings", 1, "sparse attention's settings"

    models: tuple[str, ...]
    """The class of each transformer. `boundaries` and `top_p` have an entry for each too."""
    method: str
    block_size: int
    window: tuple[int | None, ...] | None
    boundaries: tuple[tuple[float, ...], ...]
    """Falling timesteps, each the lowest of its range. The last range has none."""
    top_p: tuple[tuple[Table, ...], ...]
    """A table for each self-attention module, in the order of the layers."""
    density: float
    """The share of the blocks that was kept, on the inputs that were held out."""
    error: float
    """The relative error of the transformer's output, on the same inputs."""

    def __post_init__(self) -> None:
        check_method("method", self.method)
        if self.window is not None:
            reach_of(self.window)
        checked = {
            "models": _nested("models", self.models, 1, lambda _, name: str(name)),
            "block_size": block_pair(check_int("block_size", self.block_size))[0],
            "window": self.window and tuple(None if size is None else int(size) for size in self.window),
            "boundaries": _nested("boundaries", self.boundaries, 2, check_finite),
            "top_p": _nested("top_p", self.top_p, 4, check_share),
            "density": check_share("density", self.density),
            "error": check_finite("error", self.error),
        }
        vars(self).update(checked)
        if not 0 < len(self.models) == len(self.boundaries) == len(self.top_p):
            raise ValueError("models, boundaries and top_p must each have one entry for each transformer")
        for index, (boundaries, tables) in enumerate(zip(self.boundaries, self.top_p, strict=True)):
            if any(high <= low for high, low in itertools.pairwise(boundaries)):
                raise ValueError(f"boundaries[{index}] must fall, as timesteps do; got {list(boundaries)}")
            if {len(table) for table in tables} != {len(boundaries) + 1}:
                raise ValueError(f"each module in top_p[{index}] needs {len(boundaries) + 1} rows, one for each range")
            if len({len(row) for table in tables for row in table}) != 1:
                raise ValueError(f"the rows in top_p[{index}] must all have the same number of heads")

    def __repr__(self) -> str:
        ranges = sum(len(boundaries) + 1 for boundaries in self.boundaries)
        figures = f"{self.density:.1%} of the blocks kept; error {self.error:.2%}"
        return f"DiffusionSettings({ranges} ranges of timesteps; {figures})"

    def _check_fits(self, models: Sequence[Any]) -> None:
        own = [(name, len(tables), len(tables[0][0])) for name, tables in zip(self.models, self.top_p, strict=True)]
        if own != (given := list(map(shape_of, models))):
            texts = [
                " and ".join(
                    f"{name} with {modules} attention modules of {heads} heads" for name, modules, heads in one
                )
                for one in (own, given)
            ]
            hint = "; pass the whole pipeline" if len(given) < len(own) else ""
            raise ValueError(f"settings were calibrated for {texts[0]}, but got {texts[1]}{hint}")


def shape_of(model: Any) -> tuple[str, int, int]:
    """diffusers' class that it is or extends, its self-attention modules, and their heads."""
    adapter = adapter_for(model)
    assert adapter is not None
    name = next(base.__name__ for base in type(model).__mro__ if base.__name__ in adapter.models)
    return name, sum(map(len, adapter.layers(model))), model.config.num_attention_heads


def _nested(name: str, value: Any, depth: int, check: Callable[[str, Any], Any]) -> Any:
    if not depth:
        return check(name, value)
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, got {type(value).__name__}")
    return tuple(_nested(f"{name}[{index}]", item, depth - 1, check) for index, item in enumerate(value))

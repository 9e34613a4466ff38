"""What `calibrate` finds, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparsetile.integrations._settings_file import SettingsFile
from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.ops.attention.selection.call import check_method, check_share
from sparsetile.runtime.scalars import check_finite


@dataclass(frozen=True, repr=False)
class PrefillSettings(SettingsFile):
    """A `top_p` for each head of one model. `sparse_prefill` takes it as `settings`."""

    _FORMAT, _VERSION, _NAME = "sparsetile-prefill-settings", 1, "sparse prefill's settings"

    model_type: str
    method: str
    block_size: tuple[int, int]
    top_p: tuple[tuple[float, ...] | None, ...]
    """For each layer, its heads' values, or None if it stays exact."""
    density: float
    """The share of the visible blocks that was kept, on the batches that were held out."""
    error: float
    """The mean KL divergence of the predictions from exact attention's, on the same batches."""

    def __post_init__(self) -> None:
        check_method("method", self.method)
        if not isinstance(self.top_p, list | tuple) or not any(self.top_p):
            raise ValueError("top_p must be a list of layers, of which at least one is sparse")
        checked = {
            "top_p": tuple(_shares(index, layer) for index, layer in enumerate(self.top_p)),
            "block_size": block_pair(self.block_size),
            "density": check_share("density", self.density),
            "error": check_finite("error", self.error),
        }
        vars(self).update(checked)

    def __repr__(self) -> str:
        layers = sum(layer is not None for layer in self.top_p)
        return f"PrefillSettings({layers} layers; {self.density:.1%} of the blocks kept; divergence {self.error:.3g})"

    def _check_fits(self, config: Any, heads: Mapping[int, int]) -> None:
        """`heads` has the count of each layer that has causal attention."""
        counts = {index: len(layer) for index, layer in enumerate(self.top_p) if layer is not None}
        own = _describe(self.model_type, len(self.top_p), counts)
        given = _describe(config.model_type, config.num_hidden_layers, heads)
        if (self.model_type, len(self.top_p)) != (config.model_type, config.num_hidden_layers):
            raise ValueError(f"settings were calibrated for {own}, but the model is {given}")
        for index, count in counts.items():
            if heads.get(index) != count:
                cause = f"layer {index} of the model has {heads.get(index, 'no')} causal heads, and not {count}"
                raise ValueError(f"settings were calibrated for {own}, but {cause}")


def _describe(model_type: str, layers: int, heads: Mapping[int, int]) -> str:
    return f"{model_type} with {layers} layers of {' or '.join(map(str, sorted(set(heads.values()))))} heads"


def _shares(index: int, layer: Any) -> tuple[float, ...] | None:
    if layer is None:
        return None
    if not isinstance(layer, list | tuple):
        raise TypeError(f"top_p of layer {index} must be a list with a number for each head, got {layer!r}")
    return tuple(check_share(f"top_p of layer {index}", share) for share in layer)

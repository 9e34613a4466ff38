"""What `calibrate` finds, and its file."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.ops.attention.selection.call import check_method, check_share
from sparsetile.runtime.files import write_bytes
from sparsetile.runtime.scalars import check_finite

_FORMAT, _VERSION = "sparsetile-prefill-settings", 1


@dataclass(frozen=True, repr=False)
class PrefillSettings:
    """A `top_p` for each head of one model. `sparse_prefill` takes it as `settings`."""

    model_type: str
    method: str
    block_size: tuple[int, int]
    top_p: tuple[tuple[float, ...] | None, ...]
    """For each layer, its heads' values, or None if it stays exact."""
    density: float
    """The share of the visible blocks that was kept, on the batches that were held out."""
    error: float
    """The mean KL divergence of the predictions from exact attention's, on the same batches."""

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the settings as JSON."""
        if not overwrite and os.path.lexists(path):
            raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
        document = {"format": _FORMAT, "version": _VERSION, **asdict(self)}
        write_bytes(Path(path), json.dumps(document, indent=1).encode() + b"\n", overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        try:
            document = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
            if not isinstance(document, dict) or document.get("format") != _FORMAT:
                raise ValueError(f'it has no "format": "{_FORMAT}"')
            if document.get("version") != _VERSION:
                raise ValueError(f"its version is {document.get('version')!r}, and this release reads {_VERSION}")
            names = {field.name for field in fields(cls)}
            if odd := (set(document) - {"format", "version"}) ^ names:
                raise ValueError(f"these entries are missing or unknown: {', '.join(sorted(odd))}")
            return cls(**{name: document[name] for name in names})
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"cannot read {path} as sparse prefill's settings: {error}") from error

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

    def _check_fits(self, config: Any) -> None:
        heads = " or ".join(sorted({str(len(layer)) for layer in self.top_p if layer is not None}))
        own = f"{self.model_type} with {len(self.top_p)} layers of {heads} heads"
        given = f"{config.model_type} with {config.num_hidden_layers} layers of {config.num_attention_heads} heads"
        if own != given:
            raise ValueError(f"settings were calibrated for {own}, but the model is {given}")


def _shares(index: int, layer: Any) -> tuple[float, ...] | None:
    if layer is None:
        return None
    if not isinstance(layer, list | tuple):
        raise TypeError(f"top_p of layer {index} must be a list with a number for each head, got {layer!r}")
    return tuple(check_share(f"top_p of layer {index}", share) for share in layer)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("an entry appears twice")
    return entries

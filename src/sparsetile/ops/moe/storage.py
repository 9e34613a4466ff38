"""The saved form of `QuantizedExperts`: named tensors, in a state dict or a safetensors file."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.runtime.files import new_file
from sparsetile.runtime.numerics import ACTIVATIONS, LARGEST
from sparsetile.runtime.saved import unreadable

VERSION = 2
"""It adds `first_expert` to the header. Where that is 0, a layer is saved in version 1, which every release opens."""


class Description(NamedTuple):
    """Everything about a layer but its values."""

    experts: int
    hidden: int
    intermediate: int
    dtype: torch.dtype
    activation: str
    first_expert: int = 0

    def ids(self) -> range:
        return range(self.first_expert, self.first_expert + self.experts)

    def header(self) -> list[int]:
        activation = list(ACTIVATIONS).index(self.activation)
        return [VERSION, activation, self.first_expert] if self.first_expert else [1, activation]

    def layout(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor but the header."""
        layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        sizes = {"gate_up": (2 * self.intermediate, self.hidden), "down": (self.hidden, self.intermediate)}
        for name, (outputs, inputs) in sizes.items():
            layout[f"{name}_weight"] = (self.experts, outputs, inputs), self.dtype
            layout[f"{name}_scale"] = (self.experts, outputs), torch.float32
            layout[f"{name}_smooth"] = (self.experts, inputs), torch.float32
        return layout


def _read_header(header: Any) -> tuple[str, int]:
    """The activation and the first expert."""
    if not isinstance(header, Tensor) or header.dtype != torch.int32 or header.dim() != 1 or not len(header):
        raise ValueError("it has no int32 vector named header, so it is no saved QuantizedExperts")
    version, *rest = header.tolist()
    if not 1 <= version <= VERSION:
        advice = "; upgrade sparsetile" if version > VERSION else ""
        raise ValueError(f"it has format version {version}, and this sparsetile reads versions 1 to {VERSION}{advice}")
    if len(rest) != version or not 0 <= rest[0] < len(ACTIVATIONS):
        raise ValueError(f"its header {header.tolist()} names no activation that this sparsetile knows")
    if version > 1 and rest[1] < 1:
        raise ValueError(f"its header {header.tolist()} names no first expert above 0")
    return list(ACTIVATIONS)[rest[0]], rest[1] if version > 1 else 0


def describe(tensors: Mapping[str, Any]) -> Description:
    """What these tensors hold. Raises ValueError unless they are a whole and consistent layer."""
    (activation, first_expert), down = _read_header(tensors.get("header")), tensors.get("down_weight")
    if not isinstance(down, Tensor) or down.dim() != 3 or down.dtype not in LARGEST or not down.numel():
        raise ValueError("its down_weight must be (experts, hidden, intermediate) in int8 or float8_e4m3fn")
    experts, hidden, intermediate = down.shape
    description = Description(experts, hidden, intermediate, down.dtype, activation, first_expert)
    if missing := [name for name in description.layout() if name not in tensors]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    check_tensors(tensors, description)
    return description


def check_tensors(tensors: Mapping[str, Tensor], description: Description) -> None:
    """Raises ValueError unless they suit the layer. Some may be absent, as in one shard of a checkpoint."""
    for name in ("header", *description.layout()):
        if name in tensors and (problem := unreadable(tensors[name])):
            raise ValueError(f"its {name} {problem}")
    if "header" in tensors:
        for name, saved in zip(("activation", "first_expert"), _read_header(tensors["header"]), strict=True):
            if saved != (own := getattr(description, name)):
                raise ValueError(f"it was saved with {name} {saved!r}, and the layer has {own!r}")
    for name, (shape, dtype) in description.layout().items():
        if (tensor := tensors.get(name)) is None:
            continue
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(f"its {name} must be {shape} in {dtype}, got {tuple(tensor.shape)} in {tensor.dtype}")
        if dtype == torch.float32 and not (tensor.isfinite() & (tensor >= 0)).all():
            raise ValueError(f"its {name} holds values that are negative or not finite")


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError("saving and loading QuantizedExperts needs safetensors: pip install safetensors") from error
    return safetensors


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    """The CRC-32 of the tensors' bytes, in the order of their names."""
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def write(tensors: Mapping[str, Tensor], path: Path, overwrite: bool) -> None:
    """The file appears whole or not at all."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {path.parent} does not exist")
    if path.is_file() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name or pass overwrite=True")
    copies = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with new_file(path, overwrite=overwrite) as draft:
        _safetensors().torch.save_file(copies, draft, metadata={"crc32": _checksum(copies)})


def read(path: Path) -> dict[str, Tensor]:
    safetensors = _safetensors()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged, or no safetensors file ({error})") from error
    if "crc32" in metadata and metadata["crc32"] != _checksum(tensors):
        raise ValueError("it is damaged: its tensors do not have the checksum that was saved with them")
    return tensors

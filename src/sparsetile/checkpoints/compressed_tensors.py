"""What compressed-tensors wrote: its settings in config.json, and its `sparse-24-bitmask` format.

That format, of its versions 0.9 to 0.14, has two values and four bits for each group of four columns.
"""

import re
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import pretrained, saved
from sparsetile.ops.sparse24.groups import DTYPES, FIRST_TWO, ceil_div, slabs

FORMAT = "sparse-24-bitmask"
_PARTS = ("shape", "compressed", "bitmask")
_FORMATS = (None, "dense", FORMAT, "float-quantized", "int-quantized", "naive-quantized")
# For each nibble of the mask, the nibble of its two positions. 0 stands for a mask without exactly two bits.
_POSITIONS = [0, 0, 0, 0x4, 0, 0x8, 0x9, 0, 0, 0xC, 0xD, 0, 0xE, 0, 0, 0]

KV_CACHE_SCALE = re.compile(r"\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.output_(scale|zero_point))$")
"""The tensors that a server needs for an 8-bit KV cache. A 16-bit cache has no use for them."""


def _settings(config: dict[str, Any]) -> Any:
    return config.get("quantization_config") or config.get("compression_config") or {}


def is_from_sparsetile(config: dict[str, Any]) -> bool:
    """Whether `save_pretrained` wrote it for a model with `SparseLinear` layers. `check_config` comes first."""
    return _settings(config).get("quant_method") == pretrained.METHOD


def is_weight_only(config: dict[str, Any]) -> bool:
    """Whether some weights were quantised for activations of more than 8 bits. `check_config` comes first."""
    groups = _settings(config).get("config_groups") or {}
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise ValueError("config.json is damaged: config_groups and each group in it must be objects")
    activations = [group.get("input_activations") for group in groups.values() if group.get("weights")]
    return any(not isinstance(found, dict) or found.get("num_bits", 8) != 8 for found in activations)


def check_config(config: dict[str, Any]) -> None:
    """Refuses a compression that these tensors alone would not undo."""
    settings = _settings(config)
    if not settings:
        return
    sparsity = (settings.get("sparsity_config") or {}) if isinstance(settings, dict) else None
    if not isinstance(sparsity, dict):
        raise ValueError("config.json is damaged: quantization_config and its sparsity_config must be objects")
    method = settings.get("quant_method", "compressed-tensors")
    if method not in ("compressed-tensors", pretrained.METHOD, pretrained.EXPERTS_METHOD):
        raise ValueError(f"it is quantised by {method!r}, which is not supported; use the 16-bit checkpoint")
    if method != "compressed-tensors" and (version := settings.get("version", 1)) != pretrained.VERSION:
        raise ValueError(
            f"its quantization_config has version {version!r}, which this release cannot read; upgrade sparsetile"
        )
    for found in (sparsity.get("format"), settings.get("format")):
        if found not in _FORMATS:
            raise ValueError(f"it is compressed as {found!r}; the supported formats are {', '.join(_FORMATS[1:])}")
    if settings.get("transform_config"):
        raise ValueError("its activations need the transforms in its transform_config, which are not supported")


def convert(tensors: dict[str, Tensor]) -> None:
    """Rewrites each bitmask matrix as the entries that a `SparseLinear` saves."""
    layers = {name.rpartition(".")[0] for name in tensors if name.endswith((".compressed", ".bitmask"))}
    for layer in sorted(layers):
        if missing := [part for part in _PARTS if f"{layer}.{part}" not in tensors]:
            raise ValueError(f"{layer}.{missing[0]} is missing")
        shape, values, mask = (tensors.pop(f"{layer}.{part}") for part in _PARTS)
        rows, columns = _check_sizes(layer, shape, values, mask)
        entries = saved.header(rows, columns, values.device), values, _positions(layer, mask, columns)
        tensors.update({f"{layer}.weight.{key}": entry for key, entry in zip(saved.KEYS, entries, strict=True)})


def _check_sizes(layer: str, shape: Tensor, values: Tensor, mask: Tensor) -> tuple[int, int]:
    if shape.dtype not in (torch.int32, torch.int64) or shape.numel() != 2:
        raise ValueError(f"{layer}.shape must be two integers, got {tuple(shape.shape)} in {shape.dtype}")
    rows, columns = shape.flatten().tolist()
    if rows < 1 or columns < 1 or columns % 4:
        raise ValueError(f"{layer}.shape must be positive, with columns in fours, got {rows} x {columns}")
    for part, tensor, size, dtypes in (
        ("compressed", values, (rows, columns // 2), DTYPES),
        ("bitmask", mask, (rows, ceil_div(columns, 8)), (torch.uint8,)),
    ):
        if tensor.shape != size or tensor.dtype not in dtypes:
            raise ValueError(
                f"{layer}.{part} must be {size} in {' or '.join(map(str, dtypes))} for a weight of {rows} x {columns}, "
                f"got {tuple(tensor.shape)} in {tensor.dtype}"
            )
    return rows, columns


def _positions(layer: str, mask: Tensor, columns: int) -> Tensor:
    table, positions, groups = mask.new_tensor(_POSITIONS), torch.empty_like(mask), columns // 4
    for rows in slabs(len(mask), columns, mask.device):
        nibbles = table[torch.stack((mask[rows] & 15, mask[rows] >> 4), -1).flatten(1).int()]
        nibbles[:, groups:] = FIRST_TWO & 15
        if not nibbles.all():
            row, group = (nibbles == 0).nonzero()[0].tolist()
            place = f"row {rows.start + row}, columns {4 * group} to {4 * group + 3}"
            raise ValueError(f"{layer}.bitmask must set exactly two bits of each four, and does not in {place}")
        positions[rows] = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return positions

"""What a checkpoint holds, whichever format it has: compressed layers, 8-bit experts, and every other tensor."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.checkpoints import compressed_tensors, files, native
from sparsetile.checkpoints.experts import take_experts
from sparsetile.ops.moe.module import QuantizedExperts
from sparsetile.ops.sparse24 import saved
from sparsetile.ops.sparse24.module import SparseLinear
from sparsetile.ops.sparse24.weight import SparseWeight, compress_2_4
from sparsetile.pruning.layers import HALVES
from sparsetile.runtime.numerics import LARGEST


@dataclass
class Contents:
    layers: dict[str, SparseLinear]
    experts: dict[str, QuantizedExperts]
    tensors: dict[str, Tensor]
    dtype: torch.dtype | None
    """The type that was asked for, if any."""
    exact: bool
    """Whether it was saved from a model whose layers were compressed as they should be again."""
    keeps_types: bool
    """Whether it was saved from a running model with `SparseLinear` layers, so that each tensor's type is meant."""
    manifest: dict[str, Any]
    """Empty unless `save_sparse` wrote it."""

    def main_dtype(self) -> torch.dtype:
        """The type that was asked for, or else the one that most weights have."""
        sizes = Counter({torch.float32: 0})
        weights: list[Tensor | SparseWeight] = [
            *self.tensors.values(),
            *(layer.weight for layer in self.layers.values()),
        ]
        for weight in weights:
            if weight.dtype in (*HALVES, torch.float32):
                sizes[weight.dtype] += weight.shape.numel()
        return self.dtype or sizes.most_common(1)[0][0]


def check_half(name: str, dtype: torch.dtype | None) -> None:
    if dtype not in HALVES:
        raise ValueError(f"{name} cannot be compressed in float32; pass dtype=torch.bfloat16 or torch.float16")


def cast_layers(layers: dict[str, SparseLinear], dtype: torch.dtype) -> None:
    """8-bit layers take any float type as they are."""
    for name, layer in layers.items():
        if layer.weight_scale is None:
            check_half(name, dtype)
            layer.to(dtype)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Copies, which stay as they are whatever happens to the files. Tied names share one."""
    if path.is_dir():
        own = {native.MANIFEST: native.read(path)} if (path / native.MANIFEST).is_file() else {}
        mapped = files.only_checkpoint(path, own | files.read_pretrained(path))
    else:
        mapped = files.read_shards([path])
    copies = {tensor: tensor.clone() for tensor in dict.fromkeys(mapped.values())}
    return {name: copies[tensor] for name, tensor in mapped.items()}


def read_contents(path: Path, dtype: torch.dtype | None) -> Contents:
    """`path` is a folder or one safetensors file."""
    manifest = native.read_manifest(path / native.MANIFEST) if (path / native.MANIFEST).is_file() else {}
    config_file = (path.parent if path.name == files.WEIGHTS else path) / "config.json"
    config = files.read_json(config_file) if config_file.is_file() else {}
    compressed_tensors.check_config(config)
    weight_only = compressed_tensors.is_weight_only(config) and not manifest
    tensors = _read_tensors(path)
    suffixes = tuple(f".weight.{key}" for key in saved.KEYS)
    keeps_types = dtype is None and (bool(manifest) or any(name.endswith(suffixes) for name in tensors))
    for name in [name for name in tensors if name.endswith(".compressed") and tensors[name].dtype == torch.float32]:
        check_half(name, dtype)
        tensors[name] = tensors[name].to(dtype)
    compressed_tensors.convert(tensors)
    names = {name.rsplit(".", 2)[0] for name in tensors if name.endswith(suffixes)}
    names |= {name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")}
    layers = {name: _take_layer(tensors, name) for name in sorted(names)}
    exact = bool(layers) and (bool(manifest) or compressed_tensors.is_from_sparsetile(config))
    contents = Contents(layers, take_experts(tensors), tensors, dtype, exact, keeps_types, manifest)
    if weight_only:
        half = contents.main_dtype()
        for name in layers:
            layers[name] = _dequantized(name, layers[name], half)
    if dtype is not None:
        cast_layers(layers, dtype)
    return contents


def _dequantized(name: str, layer: SparseLinear, dtype: torch.dtype) -> SparseLinear:
    """An 8-bit `SparseLinear` quantises its input, which a weight-only checkpoint was not made for."""
    if layer.weight_scale is None:
        return layer
    check_half(name, dtype)
    weight = (layer.weight.to_dense().float() * layer.weight_scale[:, None]).to(dtype)
    return _layer(compress_2_4(weight), None, layer.bias)


def _take_weight(tensors: dict[str, Tensor], name: str) -> SparseWeight:
    key = f"{name}.weight"
    if key in tensors and not any(f"{key}.{part}" in tensors for part in saved.KEYS):  # Quantised, and saved dense.
        try:
            return compress_2_4(tensors.pop(key))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is quantised, so it has to be an 8-bit 2:4 matrix, but its {error}") from None
    weight = SparseWeight.from_state_dict(tensors, key + ".")
    for part in saved.KEYS:
        del tensors[f"{key}.{part}"]
    return weight


def _take_scale(tensors: dict[str, Tensor], name: str, rows: int) -> Tensor:
    scale, zero = tensors.pop(f"{name}.weight_scale", None), tensors.pop(f"{name}.weight_zero_point", None)
    if scale is None:
        raise ValueError(f"{name} has an 8-bit weight, and {name}.weight_scale is missing")
    if not scale.is_floating_point() or scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise ValueError(f"{name}.weight_scale must have one float, or one for each row, got {tuple(scale.shape)}")
    if not scale.float().isfinite().all():
        raise ValueError(f"{name}.weight_scale holds NaN or infinity")
    if zero is not None and zero.float().any():
        raise ValueError(f"{name} has zero points, and only symmetric quantisation is supported")
    for static in ("input_scale", "input_zero_point"):  # A SparseLinear finds a scale for each token instead.
        tensors.pop(f"{name}.{static}", None)
    return scale.float().reshape(-1).expand(rows).clone()


def _take_layer(tensors: dict[str, Tensor], name: str) -> SparseLinear:
    """Removes a layer's entries from `tensors`."""
    weight = _take_weight(tensors, name)
    rows, bias = weight.shape[0], tensors.pop(f"{name}.bias", None)
    scale = _take_scale(tensors, name, rows) if weight.dtype in LARGEST else None
    if bias is not None and (bias.shape != (rows,) or not bias.is_floating_point()):
        raise ValueError(f"{name}.bias must be {rows} floats, got {tuple(bias.shape)} in {bias.dtype}")
    return _layer(weight, scale, bias)


def _layer(weight: SparseWeight, scale: Tensor | None, bias: Tensor | None) -> SparseLinear:
    layer = SparseLinear(0, 0, False, "cpu", weight.dtype)
    layer.packed, (layer.out_features, layer.in_features) = weight._packed, weight.shape
    layer.weight_scale = scale
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias.detach().to(weight.dtype if scale is None else torch.float32, copy=True))
    return layer

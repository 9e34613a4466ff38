"""The folder that `save_sparse` writes, which docs/guides/checkpoints.md specifies."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.checkpoints.files import member, read_json, read_shards, require

VERSION = 1
MANIFEST = "sparsetile.json"
FORMAT = "sparsetile-2:4"
SHARD_BYTES = 2**32


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def _split(state: Mapping[str, Tensor]) -> tuple[list[list[str]], dict[str, str]]:
    """The names in each shard, and for each name that only repeats an earlier tensor, that tensor's."""
    shards: list[list[str]] = []
    tied, first_names, room = {}, dict[tuple[Any, ...], str](), 0
    for name, tensor in state.items():
        identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if tensor.numel() and (first := first_names.setdefault(identity, name)) != name:
            tied[name] = first
            continue
        if not shards or tensor.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= tensor.nbytes
    return shards, tied


def write(state: Mapping[str, Tensor], folder: Path) -> None:
    """Adds the weights and the manifest to a folder that holds the model's other files."""
    others = sorted(path.name for path in folder.iterdir())
    (shards, tied), checksums = _split(state), {}
    (folder / MANIFEST).touch()
    for number, names in enumerate(shards, 1):
        # Not model.safetensors, in which from_pretrained would find no weights, and so make up random ones.
        path = folder / f"sparse-{number:05}-of-{len(shards):05}.safetensors"
        copies = {name: state[name].to("cpu", memory_format=torch.contiguous_format, copy=True) for name in names}
        require("safetensors.torch").save_file(copies, path)
        path.chmod((folder / MANIFEST).stat().st_mode)  # The user's default, and not safetensors' private one.
        checksums[path.name] = _checksum(path)
    manifest = {"format": FORMAT, "version": VERSION, "weights": checksums, "tied": tied, "others": others}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json(path)
    version = manifest.get("version")
    if manifest.get("format") != FORMAT or type(version) is not int or version < 1:
        raise ValueError(f"{MANIFEST} is damaged: it must have the format {FORMAT!r} and a version from 1")
    if version > VERSION:
        raise ValueError(f"it has format version {version}, and this release reads {VERSION}; upgrade sparsetile")
    for key, kind in (("weights", dict), ("tied", dict), ("others", list)):
        entries: Any = manifest.get(key)
        values = entries.values() if isinstance(entries, dict) else entries
        if not isinstance(entries, kind) or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{MANIFEST} is damaged: {key!r} must be a {kind.__name__} of strings")
    return manifest


def read(folder: Path) -> dict[str, Tensor]:
    manifest = read_manifest(folder / MANIFEST)
    paths = [member(folder, name, MANIFEST) for name in manifest["weights"]]
    for path in paths:
        if _checksum(path) != manifest["weights"][path.name]:
            raise ValueError(f"{path.name} is damaged or incomplete: its checksum is not the one in {MANIFEST}")
    tensors = read_shards(paths)
    for name, first in manifest["tied"].items():
        if first not in tensors or name in tensors:
            raise ValueError(f"{MANIFEST} is damaged: {name} cannot be tied to {first}")
        tensors[name] = tensors[first]
    return tensors

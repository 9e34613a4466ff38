"""The folder that `save_sparse` writes, which docs/guides/checkpoints.md specifies, and what it may replace."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.checkpoints.files import member, read_json, read_shards, require

VERSION = 1
MANIFEST = "sparsetile.json"
FORMAT = "sparsetile-2:4"
SHARD_BYTES = 2**32

_FILE_MANAGERS_NOTES = (".DS_Store", "Thumbs.db", "desktop.ini")


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def _ties(state: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that only repeats an earlier tensor, that tensor's name."""
    tied, first_names = {}, dict[tuple[Any, ...], str]()
    for name, tensor in state.items():
        identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if tensor.numel() and (first := first_names.setdefault(identity, name)) != name:
            tied[name] = first
    return tied


def write(state: Mapping[str, Tensor], folder: Path, custom_code: str | None) -> None:
    """Adds the weights and the manifest to a folder that holds the model's other files."""
    others, tied, checksums = list(_entries(folder)), _ties(state), {}
    stored = {name: tensor for name, tensor in state.items() if name not in tied}
    split = require("huggingface_hub").split_torch_state_dict_into_shards(stored, max_shard_size=SHARD_BYTES)
    shards = split.filename_to_tensors.values()
    (folder / MANIFEST).touch()
    for number, names in enumerate(shards, 1):
        # Not model.safetensors, in which from_pretrained would find no weights, and so make up random ones.
        path = folder / f"sparse-{number:05}-of-{len(shards):05}.safetensors"
        copies = {name: state[name].to("cpu", memory_format=torch.contiguous_format, copy=True) for name in names}
        require("safetensors.torch").save_file(copies, path)
        path.chmod((folder / MANIFEST).stat().st_mode)  # The user's default, and not safetensors' private one.
        checksums[path.name] = _checksum(path)
    manifest = {"format": FORMAT, "version": VERSION, "weights": checksums, "tied": tied, "others": others}
    manifest |= {"custom_code": custom_code} if custom_code else {}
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


def check_output(path: Path, overwrite: bool, flag: str = "overwrite=True") -> None:
    """Raises now what would otherwise be found after the work. `flag` is how the user asks to overwrite."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot save to {path}: the folder {target.parent} cannot be written")
    if not target.exists():
        return
    if not target.is_dir():
        raise FileExistsError(f"{path} is a file, and the output is a folder; choose another name")
    if target == Path.cwd() or target.is_mount():
        raise FileExistsError(f"{path} is the current folder or a mount point; name a new folder inside it")
    ours, is_empty = _written_by_us(target), True
    for name in _entries(target):
        if name not in ours:
            raise FileExistsError(
                f"{path} holds {name}, which is not part of a sparsetile checkpoint, so it is never replaced; "
                "choose another name"
            )
        is_empty = False
    if not is_empty and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name or pass {flag}")
    if not os.access(target, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot save to {path}: the folder is read-only")


def _entries(folder: Path, prefix: str = "") -> Iterator[str]:
    """The relative path of all that the folder holds, but for what a file manager leaves when it shows or copies it."""
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield prefix + path.name
            yield from _entries(path, f"{prefix}{path.name}/")
        elif path.name not in _FILE_MANAGERS_NOTES and not _is_apple_double(path):
            yield prefix + path.name


def _is_apple_double(path: Path) -> bool:
    """macOS keeps a file's attributes in such a file, where the file system cannot."""
    return path.name.startswith("._") and (path.parent / path.name[2:]).exists()


def _written_by_us(folder: Path) -> set[str]:
    try:
        manifest = read_manifest(folder / MANIFEST)
    except ValueError:
        return set()
    return {MANIFEST, *manifest["weights"], *manifest["others"]}

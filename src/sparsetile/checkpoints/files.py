"""Reads JSON and safetensors files, whole or in shards. Whatever is wrong with one is a ValueError that names it."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"this needs {package}: pip install {package}") from error


@contextmanager
def loading(source: object) -> Iterator[None]:
    """Names the checkpoint in what is wrong with it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} is damaged: it must hold a JSON object")
    return content


@contextmanager
def as_utf8(folder: Path) -> Iterator[Path]:
    """The folder for transformers, which reads JSON only as plain UTF-8: links stand for all that needs no change."""
    encodings = {}
    for path in filter(Path.is_file, folder.glob("[!.]*.json")):
        with path.open("rb") as file:
            encodings[path] = json.detect_encoding(file.read(4))
    if set(encodings.values()) <= {"utf-8"}:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in folder.iterdir():
            if path in encodings:
                Path(copy, path.name).write_text(path.read_text(encodings[path], "replace"), "utf-8")
            else:
                Path(copy, path.name).symlink_to(path.resolve())
        yield Path(copy)


def member(folder: Path, name: Any, listing: str) -> Path:
    """A file that `listing` names. It cannot lie in another folder."""
    if not isinstance(name, str) or not name.isprintable() or Path(name).name != name or len(name.encode()) > 255:
        raise ValueError(f"{listing} is damaged: {name!r} is not the name of a file in its folder")
    if not (folder / name).is_file():
        raise ValueError(f"{name} is missing, though {listing} lists it")
    return folder / name


def read_shards(paths: Iterable[Path]) -> dict[str, Tensor]:
    """The tensors are mapped from the files, so they change when the files do."""
    safetensors, tensors = require("safetensors.torch"), dict[str, Tensor]()
    for path in paths:
        try:
            shard = safetensors.load_file(path)
        except (require("safetensors").SafetensorError, RuntimeError, KeyError, OSError) as error:
            raise ValueError(f"{path.name} is damaged, or is no safetensors file ({error})") from None
        if twice := tensors.keys() & shard.keys():
            raise ValueError(f"{min(twice)} is in {path.name} and in another file")
        tensors |= shard
    return tensors


def shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index.name} is damaged: its weight_map must give a file for each tensor")
    return sorted(set(places.values()))


def read_pretrained(folder: Path) -> dict[str, dict[str, Tensor]]:
    """The tensors of each checkpoint in the folder that is laid out as transformers saves it, by its file's name."""
    found = {WEIGHTS: read_shards([folder / WEIGHTS])} if (folder / WEIGHTS).is_file() else {}
    if (folder / INDEX).is_file():
        names = shard_names(folder / INDEX)
        # When one file replaces shards, save_pretrained deletes the shards and leaves their index.
        if not found or any(os.path.exists(folder / name) for name in names):
            found[INDEX] = read_shards([member(folder, name, INDEX) for name in names])
    return found


def same_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return first is second or torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def only_checkpoint(folder: Path, found: Mapping[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """Saving into a folder in a second way leaves the first checkpoint there, and nothing says which is the newer."""
    if found:
        (name, tensors), *others = found.items()
        for other_name, other in others:
            if not all(key in tensors and same_values(tensors[key], other[key]) for key in other):
                raise ValueError(
                    f"it holds two different checkpoints, {name} and {other_name}; "
                    "delete or move whichever of these two files is out of date"
                )
        return tensors
    if pickles := sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth", ".ckpt")):
        raise ValueError(
            f"it has {pickles[0]} and no {WEIGHTS}, and pickles are never loaded; convert it to safetensors"
        )
    raise ValueError(f"it has no sparsetile.json, {WEIGHTS} or {INDEX}")

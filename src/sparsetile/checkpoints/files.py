"""Reads JSON and safetensors files, whole or in shards. Whatever is wrong with one is a ValueError that names it."""

import json
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"this needs {package}: pip install {package}") from error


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


def member(folder: Path, name: Any, listing: str) -> Path:
    """A file that `listing` names. It cannot lie in another folder."""
    if not isinstance(name, str) or not name.isprintable() or Path(name).name != name or len(name.encode()) > 255:
        raise ValueError(f"{listing} is damaged: {name!r} is not the name of a file in its folder")
    if not (folder / name).is_file():
        raise ValueError(f"{name} is missing, though {listing} lists it")
    return folder / name


def read_shards(paths: Iterable[Path]) -> dict[str, Tensor]:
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


def read_pretrained(folder: Path) -> dict[str, Tensor]:
    """The tensors of a folder that is laid out as transformers saves it."""
    if (folder / WEIGHTS).is_file():
        return read_shards([folder / WEIGHTS])
    if (folder / INDEX).is_file():
        return read_shards([member(folder, name, INDEX) for name in shard_names(folder / INDEX)])
    if pickles := sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth", ".ckpt")):
        raise ValueError(
            f"it has {pickles[0]} and no {WEIGHTS}, and pickles are never loaded; convert it to safetensors"
        )
    raise ValueError(f"it has no sparsetile.json, {WEIGHTS} or {INDEX}")

"""Where a checkpoint may be saved: it replaces only what sparsetile itself wrote."""

import os
from pathlib import Path

from sparsetile.checkpoints.native import MANIFEST, read_manifest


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
    present = {entry.name for entry in target.iterdir()}
    if foreign := present - _written_by_us(target):
        raise FileExistsError(
            f"{path} holds {min(foreign)}, which is not part of a sparsetile checkpoint, so it is never replaced; "
            "choose another name"
        )
    if present and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name or pass {flag}")


def _written_by_us(folder: Path) -> set[str]:
    try:
        manifest = read_manifest(folder / MANIFEST)
    except ValueError:
        return set()
    return {MANIFEST, *manifest["weights"], *manifest["others"]}

"""A folder that appears whole or not at all, and replaces only what sparsetile itself wrote."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsetile.pruning.checkpoints.native import MANIFEST, read_manifest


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


def _flush(folder: Path) -> None:
    """So that a power cut cannot leave the new name with empty files."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def new_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` if the block ends well."""
    check_output(path, overwrite)
    target = path.resolve()
    draft = target.with_name(f".sparsetile-{uuid.uuid4().hex[:12]}")
    draft.mkdir()
    try:
        yield draft
        _flush(draft)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    old = draft.with_name(draft.name + "-old")
    try:
        check_output(path, overwrite)
        if overwrite and target.exists():
            target.rename(old)
        draft.rename(target)  # Fails if the target has come to hold anything.
    except OSError as error:
        raise FileExistsError(f"{error}. It was left alone, and the new checkpoint is in {draft}") from None
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    shutil.rmtree(old, ignore_errors=True)


def spare_name(path: Path) -> Path:
    """A free name beside `path`."""
    return path.resolve().with_name(f"{path.resolve().name}-{uuid.uuid4().hex[:8]}")

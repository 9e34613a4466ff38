"""Writes a file or a folder so that it appears whole or not at all.

The result is made inside a hidden draft folder beside its path, flushed, and renamed. A writer holds a lock on its
draft, so a later writer can tell a killed process's draft from a live one, and remove it.
"""

import ctypes
import glob
import os
import re
import shutil
import socket
import stat
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_DRAFT = re.compile(r"\.sparsetile-draft-([0-9a-f]{8})-[0-9a-f]{12}")
_ABANDONED_SECONDS = 24 * 3600
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write_bytes(path: Path, content: bytes, *, overwrite: bool) -> None:
    with new_file(path, overwrite=overwrite) as draft:
        draft.write_bytes(content)


@contextmanager
def new_file(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yields a file to fill, which becomes `path` if the block ends well. A file that it replaces passes on its mode.

    Any failure to write is an OSError that names `path`. If `path` exists by then and `overwrite` is false, the result
    is kept under another name, which the FileExistsError gives.
    """

    def check() -> None:
        _check_regular(path)
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} appeared in the meantime")

    _check_regular(path)
    with _draft(path, Path.touch) as (new, target):
        usual_mode = new.stat().st_mode
        yield new
        new.chmod(usual_mode)  # safetensors replaces the file with a private one.
        _flush(new)
        _check_or_keep(check, new, target)
        _inherit(new, target)
        new.replace(target)


@contextmanager
def new_folder(path: Path, check: Callable[[], None]) -> Iterator[Path]:
    """As `new_file`, for a folder. `check` runs last, and raises OSError unless what is at `path` may be deleted."""
    with _draft(path, Path.mkdir) as (new, target):
        yield new
        members = sorted(new.rglob("*"), reverse=True)
        for member in filter(Path.is_file, members):
            _flush(member)
        _check_or_keep(check, new, target)
        if not target.exists():
            new.rename(target)
            return
        olds = [old for old in target.iterdir() if old.is_file()]
        strictest = min(olds, key=lambda old: (old.stat().st_mode & 0o077).bit_count(), default=None)
        for member in members:
            old = target / member.relative_to(new)
            _inherit(member, strictest if strictest and member.is_file() and not old.exists() else old)
        _inherit(new, target)
        if not _exchange(new, target):
            _replace_in_two_steps(new, target)


def spare_name(path: Path) -> Path:
    """A free name beside `path`, with the same suffix."""
    target = path.resolve()
    return target.with_name(f"{target.stem[:50]}-{uuid.uuid4().hex[:8]}{target.suffix[:16]}")


def set_aside(path: Path) -> Path | None:
    """The folder that was at `path`, if its writer was killed on a file system that replaces one in two steps."""
    found = glob.glob(glob.escape(str(path.resolve())) + ".replaced-" + "[0-9a-f]" * 8)
    return Path(max(found, key=os.path.getmtime)) if found else None


@contextmanager
def _draft(path: Path, create: Callable[[Path], None]) -> Iterator[tuple[Path, Path]]:
    """The new file or folder, and the place that it is meant for. A link is written through, as `open` does."""
    target = path.resolve()
    folder = target.with_name(f".sparsetile-draft-{_host()}-{uuid.uuid4().hex[:12]}")
    _remove_dead_drafts(target.parent)
    try:
        with ExitStack() as stack:
            folder.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(OSError, NotImplementedError):  # Some network file systems have no locks.
                stack.enter_context(FileLock(folder / "lock", timeout=1))
            create(folder / "new")
            yield folder / "new", target
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from error
        if code := _RUST_OS_ERROR.search(str(error)):  # safetensors and tokenizers raise errors of their own.
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise


def _check_regular(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file; name a file")


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _remove_dead_drafts(parent: Path) -> None:
    """A lock proves nothing before its writer has taken it, nor on another host, so such a draft must also be old."""
    with suppress(OSError):
        for name in filter(None, map(_DRAFT.fullmatch, os.listdir(parent))):
            folder = parent / name[0]
            with suppress(OSError, NotImplementedError):
                was_locked_here = name[1] == _host() and (folder / "new").exists()
                if was_locked_here or time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                    with FileLock(folder / "lock", timeout=0):
                        pass
                    shutil.rmtree(folder, ignore_errors=True)


def _flush(file: Path) -> None:
    """So that a power cut cannot leave the new name with an empty file."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def _check_or_keep(check: Callable[[], None], new: Path, target: Path) -> None:
    """Making the result may have taken hours, so it is not thrown away."""
    try:
        check()
    except OSError as error:
        spare = new.rename(spare_name(target))
        raise type(error)(f"{error}. It was left alone, and the result is in {spare}") from None


def _inherit(new: Path, old: Path) -> None:
    """The mode of what is replaced, and its group and owner as far as this user may set them."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    status = old.stat()
    with suppress(OSError, AttributeError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    new.chmod(stat.S_IMODE(status.st_mode))


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. False where the system or the file system cannot, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return rename is not None and not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def _replace_in_two_steps(new: Path, target: Path) -> None:
    old = target.rename(target.with_name(f"{target.name}.replaced-{uuid.uuid4().hex[:8]}"))
    try:
        new.rename(target)
    except BaseException:
        old.rename(target)
        raise
    old.rename(new)

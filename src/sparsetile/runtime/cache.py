"""The disk cache of compiled kernels.

An entry is the SHA-256 of its key and content, then the content. It appears by an atomic rename, so processes can share
the folder without locks, and a damaged entry reads as a miss. The cache only saves time: no failure here is an error.
"""

import contextlib
import hashlib
import logging
import os
import stat
import tempfile
from pathlib import Path

from sparsetile.runtime import files

TUNED = "tuned-"
"""Starts the key of an entry that names a tiling and holds no kernel."""

_SUFFIX = ".cubin"
_DIGEST_BYTES = 32

_logger = logging.getLogger("sparsetile")


def directory() -> Path | None:
    """SPARSETILE_CACHE_DIR, or `sparsetile` in the user's cache folder. None for a user without a home."""
    if chosen := os.environ.get("SPARSETILE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # A relative path, such as a "~" that could not be expanded, would load code from the working directory.
    bases = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"))
    return next((Path(base, "sparsetile") for base in bases if os.path.isabs(base)), None)


def _spare_directory(create: bool) -> Path | None:
    """A temporary folder for when `directory()` cannot be used. It holds code, so it must be this user's alone."""
    try:
        path = Path(tempfile.gettempdir()) / f"sparsetile-{os.getuid()}"
        if create:
            path.mkdir(mode=0o700, exist_ok=True)
        status = path.lstat()
    except (OSError, AttributeError):
        return None
    private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return path if private else None


def _is_writable(folder: Path | None) -> bool:
    if folder is None:
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def writable_directory() -> Path | None:
    """Where new entries go, or None if they cannot be kept."""
    if _is_writable(directory()):
        return directory()
    spare = _spare_directory(create=True)
    return spare if _is_writable(spare) else None


def _obstacle() -> str:
    folder = directory()
    return f"{folder} is not writable" if folder else "there is no home folder"


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    for folder in filter(None, (directory(), _spare_directory(create=False))):
        with contextlib.suppress(OSError):
            entry = (folder / (key + _SUFFIX)).read_bytes()
            if entry[:_DIGEST_BYTES] == _digest(key, entry[_DIGEST_BYTES:]):
                return entry[_DIGEST_BYTES:]
    return None


def write(key: str, content: bytes) -> None:
    folder = writable_directory()
    if folder is None:
        _logger.warning("%s", describe())
        return
    try:
        files.write_bytes(folder / (key + _SUFFIX), _digest(key, content) + content, overwrite=True)
    except OSError as error:
        _logger.warning("could not keep a compiled kernel in %s: %s", folder, error)


def describe() -> str:
    """One line on where the cache is and what it holds."""
    folder = writable_directory()
    if folder is None:
        return f"{_obstacle()}, so each process compiles again; set SPARSETILE_CACHE_DIR"
    sizes = {entry.name: entry.stat().st_size for entry in folder.glob("*" + _SUFFIX) if entry.is_file()}
    tuned = sum(name.startswith(TUNED) for name in sizes)
    tilings = f", {tuned} tuned tilings" if tuned else ""
    held = f"{folder}: {len(sizes) - tuned} kernels{tilings}, {sum(sizes.values()) / 1e6:.1f} MB"
    return held if folder == directory() else f"{held} ({_obstacle()}; set SPARSETILE_CACHE_DIR to move it)"

"""The JSON file of what `calibrate` finds."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from sparsetile.runtime.files import write_bytes


@dataclass(frozen=True, repr=False)
class SettingsFile:
    """A subclass's fields are the file's entries, which its `__post_init__` checks."""

    _FORMAT: ClassVar[str]
    _VERSION: ClassVar[int]
    _NAME: ClassVar[str]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the settings as JSON."""
        if not overwrite and os.path.lexists(path):
            raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
        document = {"format": self._FORMAT, "version": self._VERSION, **asdict(self)}
        write_bytes(Path(path), json.dumps(document, indent=1).encode() + b"\n", overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        try:
            document = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
            if not isinstance(document, dict) or document.get("format") != cls._FORMAT:
                raise ValueError(f'it has no "format": "{cls._FORMAT}"')
            if document.get("version") != cls._VERSION:
                raise ValueError(f"its version is {document.get('version')!r}, and this release reads {cls._VERSION}")
            names = {field.name for field in fields(cls)}
            if odd := (set(document) - {"format", "version"}) ^ names:
                raise ValueError(f"these entries are missing or unknown: {', '.join(sorted(odd))}")
            return cls(**{name: document[name] for name in names})
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"cannot read {path} as {cls._NAME}: {error}") from error

    @classmethod
    def _read(cls, settings: Any, maker: str) -> Self:
        """The `settings` argument, which may name a file."""
        if isinstance(settings, str | os.PathLike):
            return cls.load(settings)
        if not isinstance(settings, cls):
            raise TypeError(f"settings must be what {maker} returns, or its file; got {type(settings).__name__}")
        return settings


def refuse_overruled(names: list[str]) -> None:
    if names:
        raise ValueError(f"{' and '.join(names)} cannot be given with settings, which decide that")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("an entry appears twice")
    return entries

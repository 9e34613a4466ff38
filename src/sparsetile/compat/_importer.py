"""Answers imports of the packages that have a drop-in, and questions about their installed versions."""

import importlib
import importlib.abc
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

VERSIONS = {"block_sparse_attn": "0.0.2", "flash_attn": "2.8.3", "flash_attn_3": "3.0.0", "sageattention": "2.2.0"}
"""The releases whose interfaces the modules follow. Programs compare against these to see which features exist."""

OPT_IN = ("flash_attn_3", "sageattention")
"""Programs switch to these as soon as they can import them, and their results or their speed then change."""

_PREFIX = "sparsetile.compat."


def _top_level(*packages: str) -> list[str]:
    """The names under which these distributions are imported."""
    return [*packages, *(["flash_attn_interface"] if "flash_attn_3" in packages else [])]


def _our_spec(name: str) -> ModuleSpec | None:
    """The spec of the module that stands in for `name`. Looking for it imports nothing."""
    *parents, leaf = name.split(".")
    spec = PathFinder.find_spec(leaf, [str(Path(__file__).parent.joinpath(*parents))])
    return spec if spec and spec.origin else None


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: str) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {VERSIONS[package]}\n"
            "Summary: Provided by sparsetile.compat\n",
            "top_level.txt": "".join(f"{name}\n" for name in _top_level(package)),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Importer(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """Makes a module under the original's name that holds the stand-in's contents.

    Its search path is that of the installed original, if there is one. So submodules that have no stand-in, such as
    `flash_attn.cute`, are found as usual, and see parents with the names they expect.
    """

    def __init__(self) -> None:
        self.packages: list[str] = []

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        ours = _our_spec(fullname) if fullname.partition(".")[0] in _top_level(*self.packages) else None
        if ours is None:
            return None
        spec = ModuleSpec(fullname, self, origin=ours.origin)
        spec.has_location = True
        if ours.submodule_search_locations is not None:
            installed = PathFinder.find_spec(fullname, path)
            spec.submodule_search_locations = list((installed and installed.submodule_search_locations) or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(_PREFIX + module.__name__)
        for name, value in list(vars(ours).items()):
            if isinstance(value, ModuleType) and value.__name__ == f"{ours.__name__}.{name}":
                importlib.import_module(f"{module.__name__}.{name}")
            elif not name.startswith("__") or name in ("__all__", "__doc__", "__getattr__", "__version__"):
                setattr(module, name, value)

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        context = context or self.Context()
        if context.path != sys.path:  # A question about some other directory.
            return
        for package in self.packages:
            if context.name is None or context.name.lower().replace("-", "_") == package:
                yield _Distribution(package)


def _replace_imported(packages: list[str]) -> None:
    """Swap originals that were imported earlier for their stand-ins, and keep their other submodules attached."""
    loaded = sorted(name for name, module in list(sys.modules.items()) if module and name.split(".")[0] in packages)
    for name in filter(_our_spec, loaded):
        original = sys.modules.pop(name)
        if name in packages and getattr(original, "__file__", None):
            message = f"{name} was imported before sparsetile.compat.install(); names taken from it stay the original's"
            warnings.warn(message, stacklevel=3)
    for name in loaded:
        module = importlib.import_module(name)
        parent, _, leaf = name.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], leaf, module)


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in VERSIONS:
            raise ValueError(f"there is no drop-in named {name!r}; the optional ones are: {', '.join(OPT_IN)}")


def install(*more: str) -> None:
    """Make `import block_sparse_attn` and `import flash_attn` give sparsetile's modules, in this process.

    `more` names optional drop-ins to install as well: "flash_attn_3" and "sageattention". Call it before anything
    imports these packages. Nothing is written to disk, and a later call only adds what is new.
    """
    check_names(more)
    importer = next((finder for finder in sys.meta_path if isinstance(finder, _Importer)), None)
    if importer is None:
        sys.meta_path.insert(0, importer := _Importer())
    added = [name for name in VERSIONS if (name in more or name not in OPT_IN) and name not in importer.packages]
    importer.packages += added
    _replace_imported(_top_level(*added))

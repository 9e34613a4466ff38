"""Registers `attn_implementation="sparsetile"` at the moment that a program imports transformers' models."""

import copy
import importlib
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_MODELS = "transformers.modeling_utils"
_INTEGRATION = "sparsetile.integrations.transformers"


def _register() -> None:
    """A program that never asks for our attention must run on any transformers, so a failure waits until one does."""
    try:
        importlib.import_module(_INTEGRATION).register()
    except Exception as error:
        cause, version = error, sys.modules["transformers"].__version__

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            message = f'attn_implementation="sparsetile" needs transformers 5.17 or later, and failed on {version}'
            raise ImportError(f"{message}: {cause}") from cause

        if interface := getattr(sys.modules[_MODELS], "AttentionInterface", None):
            interface.register("sparsetile", refuse)


class _Hook(importlib.abc.MetaPathFinder):
    """The integration imports the models too. Whichever of the two is imported first, registering follows its end."""

    def __init__(self) -> None:
        self._importing = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in (_MODELS, _INTEGRATION) or self._importing:
            return None
        specs = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            self._importing = True
            try:
                execute(module)
                if _MODELS in sys.modules:
                    _register()
            finally:
                self._importing = False

        spec.loader = copy.copy(spec.loader)  # A zip file's modules share one loader.
        vars(spec.loader)["exec_module"] = execute_and_register
        return spec


def register_on_import() -> None:
    if _MODELS in sys.modules:
        _register()
    elif not any(isinstance(finder, _Hook) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Hook())

"""Registers `attn_implementation="sparsetile"` at the moment that a program imports transformers' models."""

import contextlib
import importlib
import sys
from types import ModuleType
from typing import Any, NoReturn

from sparsetile.runtime.imports import when_imported

_MODELS = "transformers.modeling_utils"
_SERVER = "transformers.cli.serving.model_manager"
_INTEGRATION = "sparsetile.integrations.transformers"


def _import_integration(models: ModuleType) -> None:
    """A program that never asks for our attention must run on any transformers, so a failure waits until one does."""
    if _INTEGRATION in sys.modules:  # It is what imports the models, and its own end registers.
        return
    try:
        importlib.import_module(_INTEGRATION)
    except Exception as error:
        cause, version = error, sys.modules["transformers"].__version__

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            message = f'attn_implementation="sparsetile" needs transformers 5.17 or later, and failed on {version}'
            raise ImportError(f"{message}: {cause}") from cause

        if hasattr(models, "AttentionInterface"):
            models.AttentionInterface.register("sparsetile", refuse)


def _adapt_server(server: ModuleType) -> None:
    with contextlib.suppress(Exception):  # On a release that we do not support, the server itself refuses our name.
        importlib.import_module(f"{_INTEGRATION}.batching").adapt_server(server)


def register_on_import() -> None:
    when_imported(_INTEGRATION, lambda integration: integration.register())
    when_imported(_MODELS, _import_integration)
    when_imported(_SERVER, _adapt_server)

"""Lets transformers' continuous batching start on our attention. Models on other attention are left as they were.

transformers accepts only its own names there, and moves a 16-bit model to FlashAttention if that seems installed.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sparsetile.integrations.transformers.architectures import NAME
from sparsetile.integrations.transformers.screening import cached_windows, has_latents, screen
from sparsetile.ops.attention.call import PAGE_MULTIPLE
from sparsetile.runtime.imports import when_imported

_PACKAGE = "transformers.generation.continuous_batching"
_MADE_FOR_US = "_sparsetile_made_for_us"


@functools.cache
def register_batching() -> None:
    when_imported(f"{_PACKAGE}.continuous_api", _adapt_manager)
    when_imported(f"{_PACKAGE}.initialization", _adapt_configuration)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original as its first argument. A release that lacks the name is left alone."""
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _adapt_manager(module: ModuleType) -> None:
    manager = getattr(module, "ContinuousBatchingManager", None)
    if hasattr(manager, "_generation_step"):
        _wrap(manager, "switch_to_cb_friendly_attn", _start)
        _wrap(manager, "_generation_step", _step)


def _adapt_configuration(module: ModuleType) -> None:
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):  # 5.27's, and 5.17's
        _wrap(module, name, _allow_block_table)


def adapt_server(module: ModuleType) -> None:
    """`sparsetile run` calls this, since the server checks its arguments before anything has called `register`."""
    for name in ("ModelLoader", "ModelManager"):  # 5.27's, and 5.17's
        _wrap(getattr(module, name, None), "_validate_args", _accept_name)


def _is_ours(model: Any) -> bool:
    return bool(model.config.get_text_config()._attn_implementation == NAME)


def _start(original: Callable[..., None], manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
    vars(manager).setdefault(_MADE_FOR_US, _is_ours(model))  # A persistent manager comes here each time it starts.
    _check_unchanged(manager, model)
    if _is_ours(model):
        screen(model)
    else:
        original(manager, model, *arguments, **keywords)


def _step(original: Callable[..., None], manager: Any) -> None:
    """The check follows the step, before its tokens are delivered, since another thread may switch in its midst."""
    try:
        original(manager)
    finally:
        _check_unchanged(manager, manager.model)


def _check_unchanged(manager: Any, model: Any) -> None:
    """A manager that was made for us builds no masks, so under SDPA its requests would see each other."""
    if getattr(manager, _MADE_FOR_US, False) != _is_ours(model):
        raise ValueError(
            "the model was switched to or from sparsetile after its continuous batching manager was made; stop the "
            "manager first, and call destroy_cached_continuous_batching_manager() if it is persistent"
        )


def _allow_block_table(original: Callable[..., None], config: Any, batching: Any, *arguments: Any) -> None:
    """Without a table, decoding steps gather their keys as the other steps do."""
    if config._attn_implementation != NAME:
        original(config, batching, *arguments)
        return
    page_size = batching.page_size if hasattr(batching, "page_size") else batching.block_size
    if page_size % PAGE_MULTIPLE or has_latents(config) or any(cached_windows(config)):
        batching.max_blocks_per_request = 0


def _accept_name(original: Callable[..., None], server: Any) -> None:
    """`transformers serve` checks the name against a list of its own."""
    name = server.attn_implementation
    server.attn_implementation = None if name == NAME else name
    try:
        original(server)
    finally:
        server.attn_implementation = name

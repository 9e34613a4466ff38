"""Puts a layer where accelerate had put the module that it replaces: on a device, in the CPU's memory or on disk."""

import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.ops.sparse24.offloading import offloading_hook


def running_device(module: nn.Module) -> torch.device:
    hook = offloading_hook(module)
    return torch.device(hook.execution_device) if hook else next(module.parameters()).device


def fetched(module: nn.Module) -> AbstractContextManager[None]:
    """Inside, an offloaded module has its weights on the device that runs it."""
    if not offloading_hook(module):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)


def hook_like(old: nn.Module, layer: nn.Module, entries: Mapping[str, Tensor] | None, offload_buffers: bool) -> None:
    """Gives the layer a hook if `old` has one. If that offloads, the layer's tensors are fetched from `entries`."""
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        offloads, device = entries is not None, running_device(old)
        add_hook_to_module(layer, AlignDevicesHook(device, offloads, False, entries, offload_buffers))


def _store(old: nn.Module) -> tuple[Any, dict[str, Tensor], list[str]]:
    """What holds an offloaded module's weights, the part of it that is in memory, and the weights' keys there."""
    own = offloading_hook(old).weights_map
    store, prefix = getattr(own, "dataset", own), getattr(own, "prefix", "")
    return store, getattr(store, "state_dict", store), [prefix + name for name in old.state_dict()]


def set_aside(old: nn.Module, layer: nn.Module) -> None:
    """Takes the layer off its GPU. If the weights of `old` are on disk, the layer's are mapped from a file too."""
    layer.cpu()
    if not offloading_hook(old):
        return
    store, in_memory, keys = _store(old)
    if keys[0] not in in_memory:
        with tempfile.NamedTemporaryFile(dir=getattr(store, "save_folder", None)) as file:  # The mapping outlives it.
            torch.save(layer.state_dict(), file.name)
            layer.load_state_dict(torch.load(file.name, mmap=True, weights_only=True), assign=True)


def take_place(old: nn.Module, layer: nn.Module) -> None:
    """Frees the offloaded weights of `old`, which accelerate would keep for as long as the model lives."""
    if not offloading_hook(old):
        hook_like(old, layer.to(running_device(old)), None, False)
        return
    _, in_memory, keys = _store(old)
    for key in keys:
        in_memory.pop(key, None)
    hook_like(old, layer, layer.state_dict(), offload_buffers=True)

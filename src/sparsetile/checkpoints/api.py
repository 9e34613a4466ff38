"""`save_sparse` and `load_sparse`."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsetile.checkpoints import files, modules, native, pretrained
from sparsetile.checkpoints.contents import check_half, read_contents
from sparsetile.pruning.layers import HALVES
from sparsetile.runtime.files import new_folder


def save_sparse(
    model: nn.Module, path: str | os.PathLike[str], *, tokenizer: Any = None, overwrite: bool = False
) -> None:
    """Save a pruned model, with its configuration and tokenizer if it has them, as a folder for `load_sparse`.

    The folder appears whole or not at all. `overwrite` replaces an earlier checkpoint, and never any other files.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    files.require("safetensors")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper would hide the class and rename every tensor.
    state = model.state_dict()
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or not _has_values(value):
            raise TypeError(f"{name} is not a plain tensor with values, so it cannot be saved")
    transformers = sys.modules.get("transformers")
    target = Path(path).expanduser()
    native.check_output(target, overwrite)
    with new_folder(target, lambda: native.check_output(target, overwrite)) as folder:
        custom_code = None
        if transformers and isinstance(model, transformers.PreTrainedModel):
            pretrained.write_configs(model, folder)
            custom_code = pretrained.custom_code(model, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        native.write(state, folder, custom_code)


def _has_values(tensor: torch.Tensor) -> bool:
    """An offloaded weight has none, and a DTensor has only a part of them."""
    return not tensor.is_meta and tensor.layout == torch.strided and bool(tensor.data_ptr() or not tensor.numel())


def load_sparse(
    source: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """Load a 2:4 model with `SparseLinear` layers, in evaluation mode.

    `source` is a folder, a safetensors file, or a name on the Hugging Face Hub. It holds what `save_sparse` wrote, a
    dense checkpoint that is already 2:4, or a `sparse-24-bitmask` one. A transformers model is built from its
    config.json. Any other is passed as `model`, and is filled in place. `dtype` defaults to the checkpoint's.
    A damaged checkpoint raises ValueError. Nothing is unpickled, and no code in the checkpoint is run.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if model is not None and attn_implementation is not None:
        raise ValueError("attn_implementation is for a model that is built here, so it cannot go with model")
    if dtype not in (None, *HALVES, torch.float32):
        raise TypeError(f"dtype must be None, torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
    path = pretrained.locate(source if isinstance(source, str) else Path(source))
    with files.loading(source):
        contents = read_contents(path, dtype)
        if model is not None:
            modules.fill(model, contents)
        else:
            model = pretrained.build(path, contents, attn_implementation)
            if not contents.exact:
                required = not (contents.layers or contents.experts)
                names = modules.already_2_4(model, dict(model.named_parameters()), required)
                if names:
                    check_half(names[0], contents.main_dtype())
                contents.tensors.clear()  # So that each dense weight is freed with its layer.
                modules.compress_layers(model, names)
    return (model if device is None else model.to(device)).eval()

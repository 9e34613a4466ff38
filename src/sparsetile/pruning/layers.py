"""Finds a model's linear layers, says which of them must stay dense, and swaps the others."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.ops.sparse24.module import SparseLinear

HALVES = (torch.float16, torch.bfloat16)


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which holds its weight transposed."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    """Whether it is a dense linear layer."""
    return (isinstance(module, nn.Linear) and not isinstance(module, SparseLinear)) or _is_conv1d(module)


def matrix(layer: Any, weight: Tensor | None = None) -> Tensor:
    """A view of the layer's weight, or of one that is meant for it, as `(outputs, inputs)`."""
    weight = (layer.weight if weight is None else weight).detach()
    return weight.T if _is_conv1d(layer) else weight


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern is a run of whole parts of the dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _is_router(name: str, parent: nn.Module) -> bool:
    return matches(name, "router") or (name.rpartition(".")[2] == "gate" and hasattr(parent, "experts"))


def survey(model: nn.Module, skip: Sequence[str] = ()) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The linear layers that can be swapped, and for each of the others the reason why not."""
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]

    def obstacle(name: str, layer: Any) -> str | None:
        parent = model.get_submodule(name.rpartition(".")[0])
        if any(matches(name, pattern) for pattern in skip):
            return "skipped"
        if layer is head:
            return "the output layer"
        if _is_router(name, parent):
            return "a router"
        if isinstance(parent, nn.MultiheadAttention):
            return "read directly by nn.MultiheadAttention"
        if type(layer) is not nn.Linear and not _is_conv1d(layer):
            return "a subclass of nn.Linear"
        if layer._forward_hooks or layer._forward_pre_hooks:
            return "hooked"
        if owners[id(layer.weight)] > 1:
            return "tied to another weight"
        return None if layer.weight.numel() else "empty"

    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    dense = {name: reason for name, layer in layers.items() if (reason := obstacle(name, layer))}
    return {name: layer for name, layer in layers.items() if name not in dense}, dense


def compressed(layer: Any, dtype: torch.dtype | None = None) -> SparseLinear:
    """The `SparseLinear` for a layer that is 2:4."""
    linear = nn.Linear(1, 1, device="meta").train(layer.training)
    linear.weight, linear.bias = nn.Parameter(matrix(layer), requires_grad=False), layer.bias
    return SparseLinear.from_dense(linear, dtype=dtype)


def swap(model: nn.Module, replacements: dict[nn.Module, SparseLinear]) -> None:
    """Replaces each layer wherever the model holds it."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])
        # PyTorch's fused encoder would hand the weights to a dense kernel. These two flags only choose that path.
        if isinstance(parent, nn.TransformerEncoderLayer) and _holds_sparse(parent):
            parent.activation_relu_or_gelu = 0
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and _holds_sparse(encoder):
            encoder.use_nested_tensor = False


def _holds_sparse(module: nn.Module) -> bool:
    return any(isinstance(inner, SparseLinear) for inner in module.modules())

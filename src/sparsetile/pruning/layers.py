"""Finds a model's linear layers, says which of them must stay dense, and swaps the others."""

import dis
import functools
import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.ops.moe.module import QuantizedExperts
from sparsetile.ops.sparse24.module import SparseLinear
from sparsetile.ops.sparse24.offloading import offloading_hook
from sparsetile.ops.sparse24.pretrained import wrap_saving

HALVES = (torch.float16, torch.bfloat16)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which holds its weight transposed."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    """Whether it is a dense linear layer."""
    return (isinstance(module, nn.Linear) and not isinstance(module, SparseLinear)) or is_conv1d(module)


def matrix(layer: Any, weight: Tensor | None = None) -> Tensor:
    """A view of the layer's weight, or of one that is meant for it, as `(outputs, inputs)`."""
    weight = (layer.weight if weight is None else weight).detach()
    return weight.T if is_conv1d(layer) else weight


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern is a run of whole parts of the dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _is_router(name: str, parent: nn.Module) -> bool:
    return matches(name, "router") or (name.rpartition(".")[2] == "gate" and hasattr(parent, "experts"))


@functools.cache
def _casts_for(forward: Callable[..., Any]) -> set[str]:
    """The layers for which a module's `forward` reads `layer.weight.dtype`, which is the type to cast their input to.

    T5 and its relatives first ask whether the weight is a tensor, and so leave a `SparseLinear`'s input alone.
    """
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or {"isinstance", "int8"} <= set(code.co_names):
        return set()
    names = [instruction.argval for instruction in dis.get_instructions(code)]
    return {name for at, name in enumerate(names) if names[at + 1 : at + 3] == ["weight", "dtype"]}


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def adapters(model: nn.Module) -> set[nn.Module]:
    """The modules that peft, or LoRA written by hand, has added to the model."""
    added: set[nn.Module] = set()
    for parent in model.modules():
        from_peft = type(parent).__module__.startswith("peft.")
        for name, child in parent.named_children():
            if name.startswith("lora_") or (from_peft and name not in ("base_layer", "base_model", "model")):
                added.update(child.modules())
    return added


def _heads(model: nn.Module) -> set[nn.Module]:
    """What a transformers model puts on its base model, such as a classifier, but for further stacks of blocks."""
    heads: set[nn.Module] = set()
    transformers_model = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for parent in (module for module in model.modules() if isinstance(module, transformers_model)):
        base = parent.base_model
        for name, child in parent.named_children():
            outside = name in ("classifier", "score") if base is parent else child is not base
            if outside and not any(isinstance(inner, nn.ModuleList) for inner in child.modules()):
                heads.update(child.modules())
    return heads


def main_dtype(model: nn.Module) -> torch.dtype | None:
    """The float type that most of the model's weights have, if any has one."""
    sizes: Counter[torch.dtype] = Counter()
    for module in model.modules():
        weights: list[Any] = [module.weight] if isinstance(module, SparseLinear) else [*module.parameters(False)]
        for weight in weights:
            if weight.dtype in (*HALVES, torch.float32, torch.float64):
                sizes[weight.dtype] += weight.shape.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def survey(
    model: nn.Module, skip: Sequence[str] = (), eight_bits: bool = False
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The linear layers that can be swapped, and for each of the others the reason why not."""
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    added, heads, is_16_bit = adapters(model), _heads(model), main_dtype(model) in HALVES

    def obstacle(name: str, layer: Any) -> str | None:
        name = name.removesuffix(".base_layer")  # peft's wrapper stands in the layer's place.
        parent, own_name = _parent(model, name), name.rpartition(".")[2]
        if any(matches(name, pattern) for pattern in skip):
            return "skipped"
        if layer in added:
            return "an adapter"
        if output is model.get_submodule(name):
            return "the output layer"
        if layer in heads:
            return "the model's head"
        if _is_router(name, parent):
            return "a router"
        if isinstance(parent, nn.MultiheadAttention):
            return "read directly by nn.MultiheadAttention"
        if own_name == "dt_proj" and hasattr(parent, "A_log"):
            return "read directly by Mamba's mixer"
        if eight_bits and own_name in _casts_for(type(parent).forward):
            return "its input would be cast to 8 bits"
        if type(layer) is not nn.Linear and not is_conv1d(layer):
            return "a subclass of nn.Linear"
        if layer._forward_hooks or layer._forward_pre_hooks:
            return "hooked"
        if owners[id(layer.weight)] > 1:
            return "tied to another weight"
        if is_16_bit and layer.weight.dtype == torch.float32:
            return "kept in float32"
        return None if layer.weight.numel() else "empty"

    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    dense = {name: reason for name, layer in layers.items() if (reason := obstacle(name, layer))}
    return {name: layer for name, layer in layers.items() if name not in dense}, dense


def other_matrices(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """What each module is that holds a matrix and is no linear layer: experts and routers, and then the rest."""
    like_linear, rest = {}, {}
    for name, module in model.named_modules():
        ranks = {weight.squeeze().dim() for weight in module.parameters(recurse=False)}
        if max(ranks, default=0) < 2 or isinstance(module, nn.Linear) or is_conv1d(module):
            continue
        if _is_router(name, _parent(model, name)):
            like_linear[name] = "a router"
        elif isinstance(module, QuantizedExperts) or (3 in ranks and matches(name, "*experts")):
            like_linear[name] = "experts that are fused into one tensor"
        else:
            rest[name] = "an embedding" if isinstance(module, nn.Embedding) else "not a linear layer"
    return like_linear, rest


def compressed(layer: Any, dtype: torch.dtype | None = None) -> SparseLinear:
    """The `SparseLinear` for a layer that is 2:4."""
    linear = nn.Linear(1, 1, device="meta").train(layer.training)
    linear.weight, linear.bias = nn.Parameter(matrix(layer), requires_grad=False), layer.bias
    return SparseLinear.from_dense(linear, dtype=dtype)


def _places(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """By each module's id, because a layer as the key would keep its dense weight alive."""
    places = defaultdict(list)
    for parent in model.modules():
        for name, child in parent._modules.items():
            places[id(child)].append((parent, name))
    return places


@contextmanager
def swapping(model: nn.Module) -> Iterator[Callable[[nn.Module, nn.Module], None]]:
    """Yields a function that replaces a layer wherever the model holds it. The model is walked once, not for each."""
    places = _places(model)

    def replace(old: nn.Module, new: Any) -> None:
        if isinstance(new, SparseLinear):
            new.replaces_conv1d = is_conv1d(old) or getattr(old, "replaces_conv1d", False)
        if (hook := getattr(old, "_hf_hook", None)) and not offloading_hook(old):  # It moves inputs between GPUs.
            sys.modules["accelerate.hooks"].add_hook_to_module(new, hook)
        for parent, name in places[id(old)]:
            setattr(parent, name, new)
            if name == "base_layer" and hasattr(parent, "fan_in_fan_out"):  # How peft would merge into the weight.
                parent.fan_in_fan_out = is_conv1d(new)  # type: ignore[assignment]

    try:
        yield replace
    finally:
        _avoid_fused_encoder(model)
        wrap_saving()  # `load_sparse` builds its layers before it imports transformers.


def swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    with swapping(model) as replace:
        for old, new in replacements.items():
            replace(old, new)


def _avoid_fused_encoder(model: nn.Module) -> None:
    """PyTorch's would hand the weights to a dense kernel. These two flags only choose that path."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _holds_sparse(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and _holds_sparse(module):
            module.use_nested_tensor = False


def _holds_sparse(module: nn.Module) -> bool:
    return any(isinstance(inner, SparseLinear) for inner in module.modules())

"""Puts a checkpoint's contents into a model that already exists."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.checkpoints.compressed_tensors import KV_CACHE_SCALE
from sparsetile.checkpoints.contents import Contents, check_half
from sparsetile.checkpoints.experts import down_weight, expert_places
from sparsetile.checkpoints.files import same_values
from sparsetile.ops.sparse24.module import SparseLinear
from sparsetile.ops.sparse24.pruning import first_crowded_group
from sparsetile.pruning.layers import HALVES, compressed, is_linear, matrix, survey, swap


def check_names(missing: Collection[str], unexpected: Collection[str]) -> None:
    def listed(names: Collection[str]) -> str:
        return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    problems = [f"it lacks {listed(missing)}"] if missing else []
    problems += [f"the model has no place for {listed(unexpected)}"] if unexpected else []
    if problems:
        raise ValueError(", and ".join(problems))


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    """8-bit floats are a kind of their own: without their scales they are not the weights."""
    return tensor.is_floating_point(), tensor.is_floating_point() and tensor.element_size() == 1


def check_shapes(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    for name in sorted(tensors.keys() & wanted.keys()):
        got, want = tensors[name], wanted[name]
        if got.shape != want.shape or _kind(got) != _kind(want):
            shapes = f"{tuple(got.shape)} in {got.dtype}, and the model's is {tuple(want.shape)} in {want.dtype}"
            raise ValueError(f"{name} is {shapes}")


def without_kv_cache_scales(tensors: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name in wanted or not KV_CACHE_SCALE.search(name)}


def _check_ties(held: Mapping[str, object], saved: Mapping[str, Any], same: Callable[[Any, Any], bool]) -> None:
    """What the model holds under two names cannot take two different values."""
    first_names: dict[int, str] = {}
    for name in sorted(held.keys() & saved.keys()):
        first = first_names.setdefault(id(held[name]), name)
        if first != name and not same(saved[first], saved[name]):
            raise ValueError(f"{first} and {name} differ, and the model ties them; build the model with them untied")


def _same_layers(first: nn.Module, second: nn.Module) -> bool:
    own, other = first.state_dict(), second.state_dict()
    return own.keys() == other.keys() and all(same_values(own[key], other[key]) for key in own)


def places(model: nn.Module, layers: Mapping[str, SparseLinear]) -> dict[str, nn.Module]:
    """The model's layer for each compressed one whose name it has. Raises ValueError unless they are alike."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {name: modules[name] for name in layers if name in modules}
    for name, module in found.items():
        if not is_linear(module) and not isinstance(module, SparseLinear):
            raise ValueError(f"{name} is compressed, and the model's is a {type(module).__name__}, not a linear layer")
        shape = module.weight.shape if isinstance(module, SparseLinear) else matrix(module).shape
        if shape != layers[name].weight.shape:
            raise ValueError(f"{name} is {tuple(layers[name].weight.shape)}, and the model's is {tuple(shape)}")
        if (module.bias is None) != (layers[name].bias is None):
            raise ValueError(f"{name} has a bias in {'it' if module.bias is None else 'the model'} only")
    return found


def already_2_4(model: nn.Module, weights: Mapping[str, Tensor], required: bool) -> list[str]:
    """The dense layers that `weights` make 2:4. If they are `required`, having none is an error."""
    layers = {name: layer for name, layer in survey(model)[0].items() if f"{name}.weight" in weights}
    crowded = {name: first_crowded_group(matrix(layer, weights[f"{name}.weight"])) for name, layer in layers.items()}
    names = [name for name, place in crowded.items() if place is None]
    if required and not names:
        name, place = next(iter(crowded.items()), ("", None))
        example = f" ({name} is not, in row {place[0]} from column {place[1]})" if place else ""
        raise ValueError(f"none of its linear layers is 2:4{example}; prune it with sparsify or `sparsetile prune`")
    return names


def compress_layers(model: nn.Module, names: list[str]) -> None:
    """Those in float32 stay dense: transformers keeps a few layers of some 16-bit models that way."""
    layers = map(model.get_submodule, names)
    swap(model, {layer: compressed(layer) for layer in layers if matrix(layer).dtype in HALVES})


def fill(model: nn.Module, contents: Contents) -> None:
    """Everything is checked before the model is changed."""
    held = *model.parameters(), *model.buffers()
    if any(tensor.is_meta for tensor in held):
        raise ValueError("the model is on the meta device, or offloaded; build it on a real one")
    if any(hasattr(tensor, "device_mesh") for tensor in held):
        raise ValueError("the model is split among processes; build it whole")
    found, experts = places(model, contents.layers), expert_places(model, contents.experts)
    replaced = {*found.values(), *map(model.get_submodule, experts)}
    inside = tuple(f"{name}." for name, module in model.named_modules(remove_duplicate=False) if module in replaced)
    wanted = {name: value for name, value in model.state_dict(keep_vars=True).items() if not name.startswith(inside)}
    tensors, aliases = without_kv_cache_scales(contents.tensors, wanted), defaultdict(list)
    for name, tensor in wanted.items():
        aliases[id(tensor)].append(name)
    for names in aliases.values():  # A tied weight may be saved under one of its names only.
        if present := [name for name in names if name in tensors]:
            tensors |= {name: tensors[present[0]] for name in names if name not in present}
    check_names(wanted.keys() - tensors.keys(), tensors.keys() - wanted.keys() | contents.layers.keys() - found.keys())
    check_shapes(tensors, wanted)
    _check_ties(wanted, tensors, same_values)
    _check_ties(dict(model.named_modules(remove_duplicate=False)), {**contents.layers, **experts}, _same_layers)
    sparse = [] if contents.exact else already_2_4(model, tensors, required=not replaced)
    for name in sparse:
        check_half(name, contents.dtype or tensors[f"{name}.weight"].dtype)

    def device_of(module: nn.Module) -> torch.device:
        weight = down_weight(module)
        return (module.weight if weight is None else weight).device  # type: ignore[return-value]

    swap(model, {old: contents.layers[name].to(device_of(old)) for name, old in found.items()})
    for name, layer in experts.items():
        model.set_submodule(name, layer.to(device_of(model.get_submodule(name))))
    for name, tensor in wanted.items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(contents.dtype or tensors[name].dtype)
    model.load_state_dict(tensors, strict=False)
    compress_layers(model, sparse)

"""`densify` and `keep_2_4`: from compressed layers back to trainable ones, and training that keeps their zeros."""

from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from sparsetile.ops.sparse24.module import SparseLinear
from sparsetile.ops.sparse24.pruning import is_2_4
from sparsetile.pruning.layers import adapters, is_linear, main_dtype, matrix, swapping
from sparsetile.runtime.tensors import FLOATS


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _check_loaded(name: str, weight: Any) -> None:
    if weight.device.type == "meta":
        raise ValueError(f"{name} is on the meta device; load the whole model, without offloading")


def densify(model: nn.Module, *, dtype: torch.dtype | None = None) -> list[str]:
    """Swap each `SparseLinear` for an `nn.Linear` with the same zeros, in place, and return their names.

    A layer that stood for GPT-2's `Conv1D` becomes one again. The new weights have `dtype`. By default a 16-bit weight
    keeps its type, and an 8-bit one is multiplied by its scales and gets the type of the model's other weights.
    """
    _check_model(model)
    if isinstance(model, SparseLinear):
        raise TypeError("model is a single layer, which cannot be swapped in place; wrap it in nn.Sequential")
    if dtype not in (None, *FLOATS):
        raise TypeError(f"dtype must be None, torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
    names = [name for name, module in model.named_modules() if isinstance(module, SparseLinear)]
    for name in names:
        _check_loaded(name, model.get_submodule(name).weight)
    usual = main_dtype(model) or torch.get_default_dtype()
    with swapping(model) as replace:
        for name in names:
            layer: Any = model.get_submodule(name)
            dense = _dense(layer, dtype or (layer.weight.dtype if layer.weight_scale is None else usual))
            dense.weight.requires_grad_(not name.endswith(".base_layer"))  # Under an adapter it stays frozen.
            replace(layer, dense)
    return names


def _dense(layer: SparseLinear, dtype: torch.dtype) -> Any:
    weight = layer.weight.to_dense()
    if layer.weight_scale is not None:
        weight = weight.float() * layer.weight_scale[:, None]
    with torch.device("meta"):
        if layer.replaces_conv1d:
            from transformers.pytorch_utils import Conv1D

            dense, weight = Conv1D(layer.out_features, layer.in_features), weight.T
        else:
            dense = nn.Linear(layer.in_features, layer.out_features)
    dense.weight, dense.bias = nn.Parameter(weight.to(dtype).contiguous()), layer.bias
    if layer.bias is not None and layer.bias.dtype != dtype:
        dense.bias = nn.Parameter(layer.bias.detach().to(dtype), layer.bias.requires_grad)
    dense._is_hf_initialized = True
    return dense.train(layer.training)


class Kept:
    """What `keep_2_4` returns. It holds the zeros until `remove()`, or the end of a `with` block."""

    def __init__(self, layers: dict[str, Any]) -> None:
        self.layers = list(layers)
        """The names of the layers whose zeros are kept."""
        self._zeros = WeakKeyDictionary({layer: layer.weight.detach() == 0 for layer in layers.values()})
        self._hooks = [register_optimizer_step_post_hook(self._after_step)]
        for layer, zeros in self._zeros.items():
            trains = layer.weight.requires_grad  # A frozen weight takes no hook, and may be unfrozen later.
            self._hooks.append(layer.weight.requires_grad_().register_hook(partial(_without, zeros)))
            layer.weight.requires_grad_(trains)

    def _after_step(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        """Zero gradients are not enough for an optimizer that has momentum from before, or that mixes entries."""
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for layer, zeros in self._zeros.items():
            if id(layer.weight) in stepped:
                layer.weight.detach().masked_fill_(_placed(zeros, layer.weight), 0)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def _without(zeros: Tensor, gradient: Tensor) -> Tensor:
    return gradient.masked_fill(_placed(zeros, gradient), 0)


def _placed(zeros: Tensor, like: Any) -> Tensor:
    """The model may have been moved or sharded since its zeros were noted."""
    if not hasattr(like, "device_mesh"):
        return zeros.to(like.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(zeros, like.device_mesh, like.placements, src_data_rank=None)


def keep_2_4(model: nn.Module) -> Kept:
    """Make training leave the zeros of every 2:4 linear layer at zero, until `remove()` or the end of a `with` block.

    Their gradients are zero, and they are zeroed again after each step of any `torch.optim` optimizer. Adapters, and
    weights that are all zeros, are left free: those start at zero in order to be trained.
    """
    _check_model(model)
    added, layers = adapters(model), {}
    for name, layer in model.named_modules():
        if is_linear(layer) and layer not in added:
            _check_loaded(name, weight := matrix(layer))
            if is_2_4(weight) and 0 < weight.count_nonzero() < weight.numel():
                layers[name] = layer
    if not layers:
        compressed = any(isinstance(module, SparseLinear) for module in model.modules())
        advice = "call densify(model) first" if compressed else "prune it with sparsify(model, ..., compress=False)"
        raise ValueError(f"the model has no dense linear layer that is 2:4; {advice}")
    return Kept(layers)

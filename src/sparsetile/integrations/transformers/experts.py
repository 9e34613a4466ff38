"""Calibrates a mixture-of-experts model, and swaps its experts for `QuantizedExperts`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sparsetile import QuantizedExperts
from sparsetile.integrations.transformers.expert_parallel import ShardedExperts, has_local_ids, mesh_of, together
from sparsetile.integrations.transformers.float_experts import find_experts, read_experts
from sparsetile.integrations.transformers.placement import fetched, running_device, set_aside, take_place
from sparsetile.integrations.transformers.registration import register
from sparsetile.ops.moe.calibration import Observer
from sparsetile.ops.moe.call import check_float_weights
from sparsetile.ops.moe.module import check_settings
from sparsetile.ops.sparse24.offloading import offloading_hook
from sparsetile.pruning.batches import evaluating
from sparsetile.runtime.tensors import FLOATS

Batch = Tensor | Mapping[str, Any]


def quantize_experts(
    model: PreTrainedModel, calibration: Iterable[Batch], *, dtype: torch.dtype = torch.int8, alpha: float = 0.5
) -> list[str]:
    """Replace the model's experts by 8-bit ones, in place, and return their names. An error leaves it unchanged.

    `save_pretrained` saves the result, and `from_pretrained` loads it after `register()`. The model may be
    offloaded, spread over devices, or split by expert among processes, which must then all pass the same batches.

    Args:
        calibration: Batches to run the model on: token ids `(B, S)` or `(S,)`, or what a tokenizer returns.
        dtype: `torch.int8` or `torch.float8_e4m3fn`.
        alpha: As for `QuantizedExperts.from_float`.
    """
    meshes = _check_model(model)
    alpha = check_settings(dtype, alpha)
    observers, layers = _observe(model, meshes, calibration), {}
    for name, mesh in meshes.items():
        old, observer = model.get_submodule(name), observers.pop(name)
        with together(mesh), _naming(name):
            layers[name] = _quantized(name, old, observer, dtype, alpha)
        observer.warn_of_missed(name)
        set_aside(old, layers[name])  # So that a GPU never holds both forms of all layers.
    register()
    for name, mesh in meshes.items():
        _swap(model, name, layers.pop(name), mesh)
    return list(meshes)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot quantise {name}: {error}") from error


def _check_model(model: PreTrainedModel) -> dict[str, Any]:
    """The name of each layer's experts, and the mesh that they are split over, or None."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    foreign = getattr(model.config, "quantization_config", None) is not None
    if foreign or any(isinstance(module, QuantizedExperts) for module in model.modules()):
        raise ValueError("the model is already quantised; load it in bf16, fp16 or fp32")
    if getattr(getattr(model.config, "distributed_config", None), "pp_size", 1) > 1:
        raise ValueError("the model is split into a pipeline; load it with a device_map or with expert parallelism")
    if not (names := find_experts(model)):
        raise ValueError(f"{type(model).__name__} has no experts that follow transformers' experts interface")
    meshes = {}
    for name in names:
        module = model.get_submodule(name)
        weight = read_experts(name, module).down
        with _naming(name):
            if weight.is_meta and not offloading_hook(module):
                raise ValueError("its weights are on the meta device, and it has no hook of accelerate's to fetch them")
            if weight.dtype not in FLOATS:
                raise ValueError(f"its weights must be bf16, fp16 or fp32, got {weight.dtype}")
            meshes[name] = mesh_of(module)
    return meshes


def _inputs(batch: Batch, device: torch.device) -> dict[str, Any]:
    inputs = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dim() not in (1, 2) or not ids.numel():
        got = f"{ids.dtype} of shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(
            f'calibration must yield token ids (B, S), or what tokenizer(text, return_tensors="pt") returns; got {got}'
        )
    inputs.pop("labels", None)
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            inputs[name] = (value[None] if ids.dim() == 1 else value).to(device)
    return {**inputs, "use_cache": False}


@contextmanager
def _watching(module: nn.Module, watch: Callable[..., None]) -> Iterator[None]:
    """Calls `watch` before each forward pass. A hook would run before accelerate has fetched offloaded weights."""
    attribute = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    forward, was_own = getattr(module, attribute), attribute in vars(module)

    def watched(*arguments: Any, **options: Any) -> Any:
        watch(*arguments[:2])
        return forward(*arguments, **options)

    setattr(module, attribute, watched)
    try:
        yield
    finally:
        delattr(module, attribute)
        if was_own:
            setattr(module, attribute, forward)


def _observe(model: PreTrainedModel, meshes: dict[str, Any], calibration: Iterable[Batch]) -> dict[str, Observer]:
    """Runs the model. Each layer takes its peaks from a batch as that passes through it, without the padding."""
    observers: dict[str, Observer] = {}
    inputs: dict[str, Any] = {}
    local_ids = has_local_ids(model)

    def watch(name: str, x: Tensor, ids: Tensor) -> None:
        observer, real = observers[name], inputs.get("attention_mask")
        if real is not None and real.numel() == len(x):
            real = real.flatten().bool().to(x.device)
            x, ids = x[real], ids[real]
        gate_up = read_experts(name, model.get_submodule(name)).gate_up
        observer.observe(x, ids + observer.first_expert if local_ids else ids, gate_up)

    shortcut = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    device = running_device(model.get_input_embeddings())
    with ExitStack() as watching, evaluating(model), torch.no_grad():
        for name, mesh in meshes.items():
            _, down, activation = read_experts(name, module := model.get_submodule(name))
            experts, hidden, intermediate = down.shape
            first = mesh.get_local_rank() * experts if mesh else 0
            observers[name] = Observer(experts, hidden, intermediate, activation, first)
            watching.enter_context(_watching(module, partial(watch, name)))
        for batch in [calibration] if isinstance(calibration, (Tensor, Mapping)) else calibration:
            inputs = _inputs(batch, device)
            model(**{**shortcut, **inputs})
    if not inputs:
        raise ValueError("calibration holds no batch")
    return observers


def _quantized(name: str, old: nn.Module, observer: Observer, dtype: torch.dtype, alpha: float) -> QuantizedExperts:
    with fetched(old):
        gate_up, down, activation = read_experts(name, old)
    check_float_weights(gate_up, down)
    observer.check()
    layer = QuantizedExperts(*down.shape, dtype=dtype, activation=activation, device=down.device)
    layer._fill(gate_up, down, observer, alpha)
    return layer


def _swap(model: PreTrainedModel, name: str, layer: QuantizedExperts, mesh: Any) -> None:
    old = model.get_submodule(name)
    take_place(old, layer)
    model.set_submodule(name, (ShardedExperts(layer, mesh, old) if mesh else layer).train(model.training))

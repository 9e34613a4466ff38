"""Calibrates a mixture-of-experts model, and swaps its experts for `QuantizedExperts`."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sparsetile import QuantizedExperts
from sparsetile.integrations.transformers.float_experts import find_experts, read_experts
from sparsetile.integrations.transformers.registration import register
from sparsetile.pruning.batches import evaluating
from sparsetile.runtime.tensors import FLOATS

Batch = Tensor | Mapping[str, Any]
Routed = list[tuple[Tensor, Tensor]]


def quantize_experts(
    model: PreTrainedModel, calibration: Iterable[Batch], *, dtype: torch.dtype = torch.int8, alpha: float = 0.5
) -> list[str]:
    """Replace the model's experts by 8-bit ones, in place, and return their names. An error leaves it unchanged.

    `save_pretrained` saves the result, and `from_pretrained` loads it after `register()`.

    Args:
        calibration: Batches to run the model on: token ids `(B, S)` or `(S,)`, or what a tokenizer returns.
        dtype: `torch.int8` or `torch.float8_e4m3fn`.
        alpha: As for `QuantizedExperts.from_float`.
    """
    names = _check_model(model)
    # A layer of one weight refuses a bad dtype or alpha now, and not after the calibration.
    QuantizedExperts.from_float(torch.ones(1, 2, 1), torch.ones(1, 1, 1), None, dtype=dtype, alpha=alpha)
    routed = _record(model, names, calibration)
    layers = {}
    for name in names:
        gate_up, down, activation = read_experts(name, model.get_submodule(name))
        try:
            layer = QuantizedExperts.from_float(
                gate_up, down, routed.pop(name), dtype=dtype, activation=activation, alpha=alpha
            )
        except ValueError as error:
            raise ValueError(f"cannot quantise {name}: {error}") from error
        layers[name] = layer.cpu(), down.device  # They wait there, so that a GPU never holds both forms of all layers.
    for name, (layer, device) in layers.items():
        model.set_submodule(name, layer.train(model.training))
        layer.to(device)
    register()
    return names


def _check_model(model: PreTrainedModel) -> list[str]:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    foreign = getattr(model.config, "quantization_config", None) is not None
    if foreign or any(isinstance(module, QuantizedExperts) for module in model.modules()):
        raise ValueError("the model is already quantised; load it in bf16, fp16 or fp32")
    if not (names := find_experts(model)):
        raise ValueError(f"{type(model).__name__} has no experts that follow transformers' experts interface")
    for name in names:
        weight = read_experts(name, model.get_submodule(name)).down
        if weight.is_meta:
            raise ValueError(f"cannot quantise {name}: its weights are offloaded or not loaded")
        if weight.dtype not in FLOATS:
            raise ValueError(f"cannot quantise {name}: its weights must be bf16, fp16 or fp32, got {weight.dtype}")
    return names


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


def _record(model: PreTrainedModel, names: list[str], calibration: Iterable[Batch]) -> dict[str, Routed]:
    """Each layer's inputs and choices of experts, on the CPU and without the padding."""
    routed: dict[str, Routed] = {name: [] for name in names}
    seen = {model.get_submodule(name): routed[name] for name in names}
    inputs: dict[str, Any] = {}

    def observe(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        x, ids = (tensor.to("cpu", copy=True) for tensor in arguments[:2])
        real = inputs.get("attention_mask")
        if real is not None and real.numel() == len(x):
            real = real.flatten().bool().cpu()
            x, ids = x[real], ids[real]
        seen[module].append((x, ids))

    hooks = [module.register_forward_pre_hook(observe) for module in seen]
    shortcut = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    try:
        with evaluating(model), torch.no_grad():
            for batch in [calibration] if isinstance(calibration, (Tensor, Mapping)) else calibration:
                inputs = _inputs(batch, model.device)
                model(**{**shortcut, **inputs})
    finally:
        for hook in hooks:
            hook.remove()
    if not inputs:
        raise ValueError("calibration holds no batch")
    return routed

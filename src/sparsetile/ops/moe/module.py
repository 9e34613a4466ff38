"""The public layer."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from sparsetile.ops.moe import storage
from sparsetile.ops.moe.calibration import Observer, fill_projection
from sparsetile.ops.moe.call import ExpertsCall, Projection, check_float_weights, check_quantized_dtype, check_size
from sparsetile.ops.moe.operation import EXPERTS
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import autocast
from sparsetile.runtime.numerics import ACTIVATIONS
from sparsetile.runtime.scalars import check_count, check_finite
from sparsetile.runtime.tensors import INDICES, check_tensor

Device = torch.device | str | int | None

TENSORS = tuple(name for name in ExpertsCall._fields if name.startswith(("gate_up_", "down_")))
_SAME_SIZE_INTEGERS = {1: torch.int8, 4: torch.int32}
_MOST_IDS = 2**31 - 1


def check_settings(dtype: torch.dtype, alpha: float) -> float:
    check_quantized_dtype(dtype)
    if not 0 <= (alpha := check_finite("alpha", alpha)) <= 1:
        raise ValueError(f"alpha must be from 0 to 1, got {alpha}")
    return alpha


class QuantizedExperts(torch.nn.Module):
    """The experts of a gated MoE layer, with 8-bit weights and activations. The weights are frozen.

    Each expert computes `down(activation(gate(x)) * up(x))`. Build it with `from_float` or `load`. The constructor
    makes a layer of zeros, to be filled by `load_state_dict`.

    A layer may be a slice of a larger one. Its experts are those with the ids from `first_expert` on, and all other
    ids add nothing, so the results of a layer's slices add up to its own.
    """

    first_expert = 0
    header: Tensor
    gate_up_weight: Tensor
    gate_up_scale: Tensor
    gate_up_smooth: Tensor
    down_weight: Tensor
    down_scale: Tensor
    down_smooth: Tensor

    def __init__(
        self,
        experts: int,
        hidden: int,
        intermediate: int,
        *,
        dtype: torch.dtype = torch.int8,
        activation: str = "silu",
        first_expert: int = 0,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.experts, self.hidden = check_size("experts", experts), check_size("hidden", hidden)
        self.intermediate, self.activation = check_size("intermediate", intermediate), activation
        self.first_expert = check_count("first_expert", first_expert, _MOST_IDS - self.experts)
        check_quantized_dtype(dtype)
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")
        description = self._description(dtype)
        self.register_buffer("header", torch.tensor(description.header(), dtype=torch.int32, device=device))
        for name, (shape, kind) in description.layout().items():
            tensor = torch.zeros(shape, dtype=kind, device=device)
            if kind == dtype:  # Parameters are what libraries count and offload.
                self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(name, tensor)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        calibration: Iterable[tuple[Tensor, Tensor]] | None,
        *,
        dtype: torch.dtype = torch.int8,
        activation: str = "silu",
        alpha: float = 0.5,
        first_expert: int = 0,
    ) -> Self:
        """Smooth and quantise float experts. The layer is on their device.

        Args:
            gate_up: `(experts, 2 * intermediate, hidden)`, with the gate's rows first.
            down: `(experts, hidden, intermediate)`.
            calibration: Batches `(x, topk_ids)` of the layer's real inputs, on any device. None turns smoothing off.
            dtype: `torch.int8` or `torch.float8_e4m3fn`, for both weights and activations.
            activation: `"silu"`, `"gelu"`, `"gelu_tanh"` or `"relu"`.
            alpha: From 0 to 1. A channel's activations are divided, and its weights multiplied, by
                `max|x| ** alpha / max|w| ** (1 - alpha)`.
            first_expert: The id of the first of these experts, if they are a slice of a layer.
        """
        alpha = check_settings(dtype, alpha)
        check_float_weights(gate_up, down)
        layer = cls(*down.shape, dtype=dtype, activation=activation, first_expert=first_expert, device=down.device)
        observer = Observer(layer.experts, layer.hidden, layer.intermediate, activation, layer.first_expert)
        if calibration is not None:
            observer.observe_all(calibration, gate_up)
            observer.warn_of_missed()
        layer._fill(gate_up, down, observer, alpha)
        return layer

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """The sum over k of `topk_weights[t, k]` times expert `topk_ids[t, k]` of `x[t]`, in x's shape and dtype.

        x is `(T, hidden)` and the others are `(T, K)`. A slot whose id is not one of the layer's adds nothing.
        Gradients pass straight through the rounding, to x and `topk_weights`.
        """
        held = {**self._parameters, **self._buffers}
        try:  # Attributes take longer to read, but a wrapper may have moved the tensors there.
            tensors = [held[name] for name in TENSORS]
        except KeyError:
            tensors = [getattr(self, name) for name in TENSORS]
        if self.first_expert:
            check_tensor("topk_ids", topk_ids, INDICES)
            topk_ids = topk_ids - self.first_expert
        return self._run(x, topk_ids, topk_weights, tensors)

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, tensors: list[Any]) -> Tensor:
        return EXPERTS((*autocast(x), topk_ids, topk_weights, *tensors, None, self.activation, forced_backend()))[0]

    def take(self, experts: range) -> Self:
        """A new layer with copies of the experts that have these ids."""
        return self._copied(self._description(self.down_weight.dtype), self._values(), experts, self.down_weight.device)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the state dict as a safetensors file, which appears whole or not at all."""
        storage.write(self._values(), Path(path), overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Device = "cpu", experts: range | None = None) -> Self:
        """Read what `save` wrote. A file that is cut short, inconsistent or of a newer version raises ValueError.

        With `experts`, the layer is the slice that has those ids, and no others reach the device.
        """
        try:
            tensors = storage.read(Path(path))
            found = storage.describe(tensors)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error
        return cls._copied(found, tensors, found.ids() if experts is None else experts, device)

    @classmethod
    def _copied(cls, whole: storage.Description, tensors: Mapping[str, Tensor], ids: range, device: Device) -> Self:
        if not isinstance(ids, range):
            raise TypeError(f"experts must be a range of ids, such as range(4, 8); got {type(ids).__name__}")
        if not ids or ids.step != 1 or ids[0] not in whole.ids() or ids[-1] not in whole.ids():
            raise ValueError(f"experts must be one or more neighbouring ids of the layer's {whole.ids()}, got {ids}")
        layer = cls(**whole._replace(experts=len(ids), first_expert=ids.start)._asdict(), device=device)
        for name in TENSORS:
            getattr(layer, name).copy_(tensors[name].narrow(0, ids.start - whole.first_expert, len(ids)))
        return layer

    def extra_repr(self) -> str:
        found = self._description(self.down_weight.dtype)
        return ", ".join(f"{name}={value!r}" for name, value in found._asdict().items() if value)

    def _description(self, dtype: torch.dtype) -> storage.Description:
        return storage.Description(
            self.experts, self.hidden, self.intermediate, dtype, self.activation, self.first_expert
        )

    def _values(self) -> dict[str, Tensor]:
        state = self.state_dict()
        if any(tensor.is_meta for tensor in state.values()):
            raise ValueError(
                "the layer is on the meta device; if it is offloaded, call this inside "
                "accelerate.utils.align_module_device(layer)"
            )
        return state

    def _projections(self) -> tuple[Projection, Projection]:
        gate_up = Projection(self.gate_up_weight, self.gate_up_scale, self.gate_up_smooth)
        return gate_up, Projection(self.down_weight, self.down_scale, self.down_smooth)

    def _fill(self, gate_up: Tensor, down: Tensor, observer: Observer, alpha: float) -> None:
        with torch.no_grad():
            for projection, weights, peaks in zip(self._projections(), (gate_up, down), observer.peaks, strict=True):
                fill_projection(projection, weights, peaks, alpha)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()` and `to(dtype)` cast all floats, which would ruin scales and fp8 weights. So `fn` sees integers."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            integers = tensor.view(_SAME_SIZE_INTEGERS[tensor.element_size()])
            moved = fn(integers)
            return moved.view(tensor.dtype) if moved.dtype == integers.dtype else tensor.to(moved.device)

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Checks every tensor before any is copied: PyTorch would convert int8 to fp8 without a word."""
        names = *self._parameters, *self._buffers
        tensors = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        try:
            storage.check_tensors(tensors, self._description(self.down_weight.dtype))
        except ValueError as error:
            raise ValueError(f"cannot load the state dict into {prefix[:-1] or 'the layer'}: {error}") from error
        super()._load_from_state_dict(state_dict, prefix, *rest)

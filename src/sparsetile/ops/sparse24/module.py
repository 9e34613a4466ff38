"""A linear layer whose weight is 2:4."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparsetile.ops.sparse24 import layout, offloading, pretrained, saved
from sparsetile.ops.sparse24.api import run_layer
from sparsetile.ops.sparse24.groups import DTYPE_NAMES, DTYPES, slabs
from sparsetile.ops.sparse24.pruning import first_crowded_group
from sparsetile.ops.sparse24.torch import quantize_rows
from sparsetile.ops.sparse24.weight import DENSIFY, SparseWeight, compress_2_4, zeros
from sparsetile.runtime.numerics import LARGEST
from sparsetile.runtime.scalars import check_count

_HALVES = (torch.float16, torch.bfloat16)


def _quantized(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty_like(weight, dtype=dtype), weight.new_zeros(len(weight), dtype=torch.float32)
    for rows in slabs(weight.shape[0], weight.shape[1], weight.device):
        values[rows], scales[rows] = quantize_rows(weight[rows], dtype)
    return values, scales


class SparseLinear(nn.Linear):
    """`nn.Linear` with a frozen 2:4 weight, of which it holds one compressed copy. The bias can be trained.

    With `dtype` int8 or float8_e4m3fn, the weight has a scale for each row, and each token is quantised on its way in.
    The constructor gives a layer of zeros to load a `state_dict` into.

    It is a subclass because peft adapts only those, and `packed` is a parameter because libraries count and offload
    only those.
    """

    packed: Tensor
    weight_scale: Tensor | None
    bias: Any
    replaces_conv1d = False  # Whether it stands for GPT-2's transposed layer, which `densify` then puts back.
    _is_hf_initialized = True  # transformers would draw a random weight for a linear layer without this.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        nn.Module.__init__(self)
        pretrained.wrap_saving()
        if dtype not in DTYPES:
            raise TypeError(f"dtype must be {DTYPE_NAMES}, got {dtype}")
        in_features = check_count("in_features", in_features, saved.LARGEST_SIDE)
        out_features = check_count("out_features", out_features, saved.LARGEST_SIDE)
        self.in_features, self.out_features, self.weight_dtype = in_features, out_features, dtype
        row = torch.zeros(out_features, device=device, dtype=torch.float32 if dtype in LARGEST else dtype)
        self.register_buffer("weight_scale", row + 1 if dtype in LARGEST else None)
        self.register_parameter("bias", nn.Parameter(row) if bias else None)
        self.packed = nn.Parameter(zeros(out_features, in_features, dtype, device)._packed, requires_grad=False)

    @classmethod
    def from_dense(cls, linear: nn.Linear, *, dtype: torch.dtype | None = None) -> Self:
        """Compress a layer whose weight is already 2:4. `dtype` is the stored weight's, by default the layer's own."""
        if not isinstance(linear, nn.Linear) or isinstance(linear, SparseLinear):
            raise TypeError(f"linear must be a dense torch.nn.Linear, got {type(linear).__name__}")
        weight, dtype = linear.weight.detach(), dtype or linear.weight.dtype
        layer = cls(0, 0, False, weight.device, dtype)
        layer.out_features, layer.in_features = weight.shape
        if weight.dtype != dtype and (crowded := first_crowded_group(weight)):  # Rounding could hide it.
            row, first = crowded
            raise ValueError(f"weight is not 2:4 in row {row}, columns {first} to {first + 3}; prune it with prune_2_4")
        if dtype in LARGEST:
            weight, layer.weight_scale = _quantized(weight, dtype)
        layer.packed = compress_2_4(weight.to(dtype))._packed
        if linear.bias is not None:
            bias = linear.bias.detach().to(torch.float32 if dtype in LARGEST else dtype, copy=True)
            layer.bias = nn.Parameter(bias, linear.bias.requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> SparseWeight:  # type: ignore[override]
        return SparseWeight(self.packed, (self.out_features, self.in_features), self.weight_dtype)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type that peft gives a new adapter. It would otherwise round the adapter to fp8."""
        return self.weight_dtype if self.weight_dtype in _HALVES else torch.float32

    def forward(self, x: Tensor) -> Tensor:
        packed: Any
        try:  # Attributes take longer to read, but a wrapper or a parametrisation may have moved the tensors there.
            packed, bias, scale = self._parameters["packed"], self._parameters["bias"], self._buffers["weight_scale"]
        except KeyError:
            packed, bias, scale = self.packed, self.bias, self.weight_scale
        return run_layer(x, packed, bias, scale, self.out_features, self.in_features, self.weight_dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, dtype={self.weight_dtype}"

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:  # type: ignore[override]
        """Makes `packed.numel()` the number of weights that it stands for, so that a model counts as its dense form.

        Every walk over a model's parameters comes here first, whichever library last replaced the parameter.
        """
        if not torch.compiler.is_compiling() and type(self.packed) is nn.Parameter:
            self.packed.numel = partial(int, self.out_features * self.in_features)  # type: ignore[method-assign]
        return super().named_modules(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if getattr(value, "_packed", None) is not self.packed:  # peft assigns a layer's own weight as it unloads.
                raise TypeError(f"the weight of a SparseLinear cannot be replaced; {DENSIFY}")
            return
        if name == "packed" and name in self._parameters and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        elif name == "_hf_hook":
            offloading.adapt(self, value)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast reaches the values inside a 16-bit weight, and leaves an 8-bit weight and its fp32 scales alone."""
        if fn(self.packed.new_empty(0)).dtype != torch.uint8:
            raise TypeError("a SparseLinear cannot be cast with type(); use to()")
        scale, dtype = self.weight_scale, self.weight_dtype
        if scale is None:
            dtype = fn(self.packed.new_empty(0, dtype=dtype)).dtype
            if dtype not in _HALVES:
                raise TypeError(f"a SparseLinear can be cast to float16 or bfloat16, got {dtype}")

        def apply(tensor: Tensor) -> Tensor:
            return fn(tensor.view(torch.int32)).view(torch.float32) if id(tensor) == id(scale) else fn(tensor)

        super()._apply(apply, recurse)
        if dtype != self.weight_dtype:
            self.packed, self.weight_dtype = layout.convert(self.packed, self.weight_dtype, dtype), dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the weight in its saved format too, among the buffers."""
        state = super().__getstate__()
        parameters = {name: parameter for name, parameter in self._parameters.items() if name != "packed"}
        return state | {"_parameters": parameters, "_buffers": state["_buffers"] | {"packed": self.weight}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state["_buffers"].pop("packed")._packed
        super().__setstate__(state)
        pretrained.wrap_saving()
        self.packed = nn.Parameter(packed, requires_grad=False)
        self._non_persistent_buffers_set.discard("packed")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(self.weight.state_dict(prefix + "weight."))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "packed"]

    def _load_from_state_dict(  # type: ignore[override]
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        keys = [prefix + key for key in saved.LAYER_KEYS]
        for name in ("bias", "weight_scale"):
            if getattr(self, name) is not None and prefix + name in state:
                saved.check_row_values(state, prefix + name, self.out_features, finite=name == "weight_scale")
        if any(key in state for key in keys):
            loaded = SparseWeight.from_state_dict(state, prefix + "weight.")
            self._adopt(loaded, prefix, metadata.get("assign_to_params_buffers", False))
        else:
            missing += keys
        others = {key: value for key, value in state.items() if key not in keys}
        super()._load_from_state_dict(
            others | {prefix + "packed": self.packed}, prefix, metadata, strict, missing, *rest
        )

    def _adopt(self, loaded: SparseWeight, prefix: str, assign: bool) -> None:
        convertible = loaded.dtype == self.weight_dtype or (loaded.dtype in _HALVES and self.weight_dtype in _HALVES)
        if loaded.shape != self.weight.shape or not convertible:
            raise ValueError(f"{prefix}weight is {loaded}, which does not fit this layer's {self.weight}")
        if assign:
            self.packed, self.weight_dtype = loaded._packed, loaded.dtype
        elif loaded.dtype == self.weight_dtype:
            self.packed.copy_(loaded._packed)
        else:
            self.packed.copy_(layout.convert(loaded._packed, loaded.dtype, self.weight_dtype))

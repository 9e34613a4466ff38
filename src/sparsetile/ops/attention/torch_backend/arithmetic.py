"""Matrix products whose operands have the call's precision, and the gathers and sums around them."""

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call

_NARROW = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TF32_DROPPED_BITS = 13


def _pytorch_rounds_operands(device: torch.device) -> bool:
    """Whether the user has let PyTorch's own fp32 products on this device use a narrower type."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")


class Arithmetic:
    """Values are held in fp32, or in float64 for float64 inputs. Operands are rounded, then widened again."""

    def __init__(self, call: Call) -> None:
        self.dtype = torch.promote_types(call.q.dtype, torch.float32)
        self._precision = call.precision
        exact = call.precision == "ieee" and _pytorch_rounds_operands(call.q.device)
        self._product_dtype = torch.float64 if exact else self.dtype

    def operand(self, x: Tensor) -> Tensor:
        if self._precision in _NARROW:
            x = x.to(_NARROW[self._precision])
        elif self._precision == "tf32":
            x, unit = x.float(), 1 << _TF32_DROPPED_BITS
            rounded = ((x.view(torch.int32) + unit // 2) & -unit).view(torch.float32)
            x = torch.where(x.isnan(), x, rounded)
        return x.to(self.dtype)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a.to(self._product_dtype), b.to(self._product_dtype)).to(self.dtype)


def gather(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, by the faster route."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def accumulate(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """`table[rows] += values` with repeated rows, by the operation that sums in a fixed order on this device."""
    rows, values = rows.flatten(), values.flatten(0, rows.dim() - 1)
    if table.is_cpu:
        table.index_add_(0, rows, values)
    else:
        table.index_put_((rows,), values, accumulate=True)

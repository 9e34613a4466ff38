"""A compressed 2:4 matrix."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import layout, saved
from sparsetile.ops.sparse24.groups import DTYPE_NAMES, DTYPES, bits, select, slabs
from sparsetile.ops.sparse24.pruning import check_matrix, first_crowded_group

DENSIFY = "call sparsetile.densify(model) first, and sparsify to compress it again"


class SparseWeight:
    """A 2:4 matrix in the order that the kernels read. Get one from `compress_2_4` or `from_state_dict`."""

    def __init__(self, packed: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._packed, self.shape, self.dtype = packed, torch.Size(shape), dtype

    @property
    def device(self) -> torch.device:
        return self._packed.device

    @property
    def nbytes(self) -> int:
        """All the memory that it holds, padding included."""
        return self._packed.nbytes

    def to(self, device: torch.device | str | int) -> "SparseWeight":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(
                f"device must be a device, got {device!r}; for another dtype, compress the matrix again, "
                f"and for a model's weight as a tensor, {DENSIFY}"
            )
        return SparseWeight(self._packed.detach().to(device), self.shape, self.dtype)

    def to_dense(self) -> Tensor:
        return layout.to_dense(self._packed, self.shape[0], self.shape[1], self.dtype)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Three tensors in a versioned format, ready for `torch.save` or safetensors."""
        rows, columns = self.shape
        shapes = saved.shapes(rows, columns)
        values = self._packed.new_empty(shapes["values"], dtype=self.dtype)
        positions = self._packed.new_empty(shapes["positions"])
        for run in slabs(rows, columns, self.device, layout.BAND_ROWS):
            kept, positions[run] = layout.unpack(self._packed, run, columns, self.dtype)
            bits(values)[run] = bits(kept)
        tensors = saved.header(rows, columns, self.device), values, positions
        return {prefix + key: tensor for key, tensor in zip(saved.KEYS, tensors, strict=True)}

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor], prefix: str = "") -> "SparseWeight":
        """Checks and loads what `state_dict` gave. A damaged or newer matrix raises ValueError."""
        return assemble(*saved.read(state, prefix))

    # Libraries take a linear layer's weight for a tensor. These three tell their users what to do.

    @property
    def data(self) -> NoReturn:
        raise TypeError(
            "a compressed 2:4 weight cannot be merged, fused or changed in place, and merging an adapter ends the 2:4 "
            f"pattern; {DENSIFY}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        advice = f", since it is no tensor; {DENSIFY}" if hasattr(Tensor, name) else ""
        raise AttributeError(f"a SparseWeight has no attribute {name!r}{advice}")

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"{getattr(function, '__name__', function)} needs a tensor, and got a SparseWeight; {DENSIFY}")

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseWeight.from_state_dict, (self.state_dict(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseWeight":
        return SparseWeight(self._packed.clone(), self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"SparseWeight({self.shape[0]} x {self.shape[1]}, dtype={self.dtype}, device={self.device})"


def _assemble(like: Tensor, columns: int, kept: Callable[[slice], tuple[Tensor, Tensor]]) -> SparseWeight:
    """`kept` gives the values and positions of a run of rows. `like` has the rows, dtype and device."""
    packed = like.new_empty(layout.packed_shape(len(like), columns, like.element_size()), dtype=torch.uint8)
    for rows in slabs(len(like), columns, like.device, layout.BAND_ROWS):
        packed[layout.bands_of(rows)] = layout.pack(*kept(rows), packed.shape[1])
    return SparseWeight(packed, (len(like), columns), like.dtype)


def assemble(values: Tensor, positions: Tensor, columns: int) -> SparseWeight:
    """From the saved form, once `saved.read` has checked it."""
    return _assemble(values, columns, lambda rows: (values[rows], positions[rows]))


def zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device | str | None) -> SparseWeight:
    """Every fragment is the same, padding included, so only one is packed."""
    fragment = _assemble_dense(torch.zeros(1, 4, dtype=dtype, device=device))._packed[0, 0]
    bands, steps, _ = layout.packed_shape(rows, columns, dtype.itemsize)
    return SparseWeight(fragment.repeat(bands, steps, 1), (rows, columns), dtype)


def _assemble_dense(weight: Tensor) -> SparseWeight:
    return _assemble(weight, weight.shape[1], lambda rows: select(weight[rows]))


def compress_2_4(weight: Tensor) -> SparseWeight:
    """Compress a matrix that is already 2:4. Nothing is pruned: any other matrix raises ValueError."""
    check_matrix(weight)
    if weight.dtype not in DTYPES:
        raise TypeError(f"weight must be {DTYPE_NAMES}, got {weight.dtype}; convert it first")
    if max(weight.shape) > saved.LARGEST_SIDE:
        raise ValueError(f"weight may have at most 2**30 rows and columns, got shape {tuple(weight.shape)}")
    if crowded := first_crowded_group(weight):
        row, first = crowded
        group = weight[row, first : first + 4].tolist()
        raise ValueError(
            f"weight is not 2:4: row {row}, columns {first} to {first + len(group) - 1} hold {group}, "
            "and at most two of them may be non-zero; prune it with prune_2_4"
        )
    return _assemble_dense(weight.detach())

"""The ways to make one weight 2:4, each with what it has to know about the layer's inputs."""

import torch
from torch import Tensor

from sparsetile.ops.sparse24.groups import slabs
from sparsetile.ops.sparse24.pruning import prune_2_4

_DAMPINGS = (0.01, 0.1, 1.0)  # Shares of the mean of the diagonal. The first that can be factored is used.
_PANEL = 128  # Columns whose effect on all later ones is applied in one product.


class Method:
    """Watches one layer's inputs, then prunes its weight."""

    def __init__(self) -> None:
        self.tokens = 0
        self.sums = torch.zeros(())

    def observe(self, x: Tensor) -> None:
        """`x` is `(tokens, columns)`."""
        self.tokens += len(x)

    def prune(self, weight: Tensor) -> Tensor:
        """A 2:4 matrix of the same shape and type."""
        raise NotImplementedError


class Magnitude(Method):
    def prune(self, weight: Tensor) -> Tensor:
        return prune_2_4(weight)


class Wanda(Method):
    """Keeps the weights with the largest product of their magnitude and their input channel's norm."""

    def observe(self, x: Tensor) -> None:
        super().observe(x)
        self.sums = self.sums + x.float().square().sum(0)

    def prune(self, weight: Tensor) -> Tensor:
        norms, pruned = self.sums.sqrt(), weight.clone()
        for rows in slabs(weight.shape[0], weight.shape[1], weight.device):
            # The floor lets magnitude decide between channels that calibration left silent.
            scores = weight[rows].double() * norms.double().clamp_min(1e-100)
            pruned[rows].masked_fill_(prune_2_4(scores) == 0, 0)
        return pruned


class SparseGPT(Method):
    """Goes through the columns in order, and lets the later ones make up for each weight that is removed.

    With `U.T @ U` the inverse of the inputs' Gram matrix, removing `w` from column `j` adds `(w / U[j, j]) ** 2` to the
    squared error of the output, once `w / U[j, j] * U[j]` has been taken from its row.
    """

    def observe(self, x: Tensor) -> None:
        if not self.tokens:
            self.sums = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float32)
        super().observe(x)
        x = x.float()
        self.sums.addmm_(x.T, x)

    def prune(self, weight: Tensor) -> Tensor:
        factor = _inverse_factor(self.sums)
        columns = weight.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for start in range(0, len(columns), _PANEL):
            stop = start + _PANEL
            errors = _prune_panel(columns[start:stop], factor[start:stop, start:stop])
            columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
        return columns.T.to(weight.dtype)


def _inverse_factor(gram: Tensor) -> Tensor:
    """The upper triangular `U` for which `U.T @ U` inverts the scaled and damped matrix.

    Factoring with rows and columns reversed gives `gram = R @ R.T` with `R` upper triangular, and `U` is its inverse.
    That takes one factorisation, and none of an inverse that has already lost digits.
    """
    scale = gram.diagonal().double().mean().item() or 1.0
    for damping in _DAMPINGS:
        reverse = gram.flip(0, 1).div_(scale)
        reverse.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(reverse)
        del reverse
        if not failed:
            identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise ValueError("the calibration inputs give a matrix that cannot be factored; use method='wanda'")


def _prune_panel(columns: Tensor, factor: Tensor) -> Tensor:
    """Prunes in place, with each column of the weight as a row. Returns what was removed, over the pivots."""
    errors, pivots = torch.empty_like(columns), factor.diagonal()[:, None]
    for first in range(0, len(columns), 4):
        costs = (columns[first : first + 4] / pivots[first : first + 4]).abs()
        kept = costs.argsort(dim=0, descending=True, stable=True)[:2]
        removed = torch.ones_like(costs, dtype=torch.bool).scatter_(0, kept, False)
        for column, gone in enumerate(removed, first):
            errors[column] = columns[column] * gone / pivots[column]
            columns[column].masked_fill_(gone, 0)
            columns[column + 1 :].addr_(factor[column, column + 1 :], errors[column], alpha=-1)
    return errors


METHODS: dict[str, type[Method]] = {"magnitude": Magnitude, "wanda": Wanda, "sparsegpt": SparseGPT}

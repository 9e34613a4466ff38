"""What `sparse_prefill` and `sparse_attention` have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

import sparsetile
from sparsetile.runtime import private
from sparsetile.runtime.checks import is_recording


def wrappers_and_model(model: nn.Module) -> list[nn.Module]:
    """The wrappers of torch.compile, peft and data parallelism, outermost first, and last the model inside them."""
    inner: nn.Module | None
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    if "_orig_mod" in children:
        inner = children["_orig_mod"]
    elif any(base.__module__.startswith("peft.") for base in type(model).__mro__):
        inner = children.get("base_model", children.get("model"))
    else:
        inner = children.get("module") if len(children) == 1 else None
    return [model] if inner is None else [model, *wrappers_and_model(inner)]


def device_of(module: nn.Module) -> torch.device:
    """The CPU for a layer whose weights are offloaded."""
    return next((weight.device for weight in module.parameters() if not weight.is_meta), torch.device("cpu"))


def selection_keywords(heads: int, **options: Any) -> dict[str, Any]:
    """Those that are not None, with limits as numbers. `select_blocks` refuses bad ones now, not in the first call."""
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: given[name].tolist() for name in ("top_p", "top_k") if isinstance(given.get(name), Tensor)}
    sample = torch.empty(1, 0, heads, 8, device="cpu")
    with sparsetile.use_backend("torch"):
        sparsetile.select_blocks(sample, sample, **given)
    return given


class Tally:
    """One layer's sparse calls, their blocks, and its exact calls for each reason.

    The counts are added in place to one tensor, so that compiled code and CUDA graphs count in every run, and nothing
    waits for the device until they are read. An eager exact call, such as a decoding step, is counted on the host.
    """

    _SPARSE = ("kept", "visible", "sparse")
    IN_PRECISION = "in precision"  # Counted like a reason, for the calls that took a setting's precision.

    def __init__(self, reasons: tuple[str, ...], device: torch.device) -> None:
        self._names = (*self._SPARSE, *reasons)
        self._on_host: Counter[str] = Counter()
        self._place(torch.zeros(len(self._names), dtype=torch.int64), device)

    def add_exact(self, reason: str, q: Tensor) -> None:
        if not is_recording(q):
            self._follow(q)
            self._on_host[reason] += 1
        elif self._can_record(q):
            self._sums[self._names.index(reason)].add_(1)

    def add_sparse(self, kept: Tensor, visible: Tensor, is_sparse: Tensor, reason: str) -> None:
        """For a call of which only the device knows whether it is sparse. If not, it is exact for `reason`."""
        if not is_recording(kept):
            self._follow(kept)
        elif not self._can_record(kept):
            return
        counts = dict(zip((*self._SPARSE, reason), (kept, visible, is_sparse, ~is_sparse), strict=True))
        zero = torch.zeros_like(kept)
        self._sums.add_(torch.stack([counts.get(name, zero) for name in self._names]).to(self._sums.device))

    def read(self) -> Counter[str]:
        return Counter(dict(zip(self._names, self._sums.tolist(), strict=True))) + self._on_host

    def reset(self) -> None:
        self._sums.zero_()
        self._on_host.clear()

    def _can_record(self, tensor: Tensor) -> bool:
        """A graph that is being captured cannot reach a tensor that stayed behind when its model moved."""
        return torch.compiler.is_compiling() or self._sums.device == tensor.device

    def _follow(self, tensor: Tensor) -> None:
        if self._sums.device != tensor.device:
            self._place(self._sums, tensor.device)

    def _place(self, sums: Tensor, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._sums = sums.to(device, copy=True)
        private.mark_static(self._sums)


class SparseSetting(ABC):
    """Reports what a model's sparse layers did. As a context manager it removes itself at the end.

    Reading any of its figures waits for the GPU.
    """

    def __init__(self, tallies: dict[int, Tally], precisions: Iterable[Tally] = ()) -> None:
        self._tallies, self._precisions = tallies, list(precisions)

    @property
    def density(self) -> float | None:
        """The share of the blocks that the layers kept, or None before the first call that could skip any."""
        counts = self._total()
        return counts["kept"] / counts["visible"] if counts["visible"] else None

    @property
    def layer_densities(self) -> dict[int, float]:
        """The same for each layer that has made such a call."""
        read = {index: tally.read() for index, tally in self._tallies.items()}
        return {index: counts["kept"] / counts["visible"] for index, counts in read.items() if counts["visible"]}

    @property
    def sparse_calls(self) -> int:
        """How many of these layers' calls were sparse."""
        return self._total()["sparse"]

    @property
    def precision_calls(self) -> int:
        """How many calls ran in the `precision` that the setting was given."""
        return sum(tally.read()[Tally.IN_PRECISION] for tally in self._precisions)

    @property
    def exact_calls(self) -> int:
        """How many of these layers' calls were exact."""
        return sum(self.exact_reasons.values())

    @property
    def exact_reasons(self) -> dict[str, int]:
        """Why calls were exact, each reason with its number of calls."""
        others = (*Tally._SPARSE, Tally.IN_PRECISION)
        return {name: count for name, count in self._total().most_common() if name not in others}

    def reset(self) -> None:
        """Forget the calls so far."""
        for tally in (*self._tallies.values(), *self._precisions):
            tally.reset()

    @abstractmethod
    def remove(self) -> None:
        """Undo the setting, and restore what was there before it. Its figures stay readable."""

    def _total(self) -> Counter[str]:
        return sum((tally.read() for tally in self._tallies.values()), Counter())

    def __repr__(self) -> str:
        parts = [f"{len(self._tallies)} layers", f"{self.sparse_calls} sparse calls"]
        if (density := self.density) is not None:
            parts.append(f"{density:.1%} of the blocks kept")
        if calls := self.precision_calls:
            parts.append(f"{calls} calls in the given precision")
        parts += [f"{count} exact calls because {reason}" for reason, count in self.exact_reasons.items()]
        return f"{type(self).__name__}({'; '.join(parts)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

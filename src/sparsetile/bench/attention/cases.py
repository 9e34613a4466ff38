"""The cases of each suite, their tensors, and the work that they stand for."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.attention.pairs import LENGTH, MASKS, PairMask, pair_mask
from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.results import Record
from sparsetile.ops.attention.arguments import operand_precision

Passes = Literal["forward", "backward", "forward+backward"]
Entry = Literal["attention", "drop-in", "attention_with_cache", "one sequence"]
Inputs = Literal["normal", "outlier-keys", "offset-values"]
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention on a problem's q, k and v. The result is laid out like q."""

BIASES = ("float", "padding")

_DROP_IN_BLOCK = 128
_PADDING = 100
_FLOPS_OVER_FORWARD = {"forward": 1.0, "backward": 2.5, "forward+backward": 3.5}
_BYTES_OVER_FORWARD = {"forward": 1.0, "backward": 2.0, "forward+backward": 3.0}
_OPERANDS = {"ieee": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_OPERANDS |= {"int8": torch.int8}


class Scaled(NamedTuple):
    """A result that a kernel leaves in 8 bits."""

    values: Tensor
    scale: Tensor


@dataclass(frozen=True)
class Case:
    batch: int
    length: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    causal: bool = False
    kv_heads: int | None = None  # None: as many as `heads`
    sparsity: float | None = None  # None: dense attention, with no mask
    block: int = 128
    pattern_per_head: bool = False
    masks: int = 1  # The row is the mean over this many random masks.
    entry: Entry = "attention"  # A cache has one query for each sequence. "one sequence" joins the batch into one.
    passes: Passes = "forward"
    dropout: float = 0.0
    precision: str | None = None
    inputs: Inputs | None = None  # None is "normal", but is not recorded.
    value_dim: int | None = None  # None: `head_dim`
    mask: str | None = None  # one of `MASKS`
    bias: str | None = None  # one of `BIASES`
    row_blocks: int | None = None  # In place of a sparsity: the blocks in a row, drawn for each sequence and head.

    @property
    def queries(self) -> int:
        return 1 if self.entry == "attention_with_cache" else self.length

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def value_channels(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def gradients(self) -> bool:
        return self.passes != "forward"

    @property
    def in_8_bits(self) -> bool:
        return self.precision == "int8"

    def dense(self) -> "Case":
        return replace(self, sparsity=None, block=128, pattern_per_head=False, masks=1, entry="attention")

    def parameters(self) -> Record:
        record: Record = {"pass": self.passes, "through": self.entry, "batch": self.batch, "length": self.length}
        record |= {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        if self.value_dim:
            record["value_dim"] = self.value_dim
        record |= {"dtype": dtype_name(self.dtype), "causal": self.causal}
        if self.sparsity is not None:
            record |= {"block": self.block, "pattern_per_head": self.pattern_per_head, "target_sparsity": self.sparsity}
        if self.row_blocks:
            record |= {"tokens": self.batch * self.length, "block": self.block, "blocks_in_a_row": self.row_blocks}
        record |= {name: value for name in ("mask", "bias", "inputs") if (value := getattr(self, name))}
        return record | {"dropout": self.dropout or None, "precision": self.precision}

    def check(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"--heads ({self.heads}) must be a multiple of --kv-heads ({self.key_heads})")
        if self.entry == "drop-in":
            self.check_drop_in()
        if self.entry == "one sequence" and self.length % self.block:
            raise ValueError(f"--lengths ({self.length}) must be a multiple of --block-size ({self.block})")
        if self.in_8_bits and (self.gradients or self.dropout or self.entry == "attention_with_cache"):
            raise ValueError("--precision int8 has no backward pass, dropout or decoding")
        if self.inputs and not self.in_8_bits:
            raise ValueError("--inputs shows the error of 8-bit attention; pass --precision int8")

    def check_drop_in(self) -> None:
        if self.block != _DROP_IN_BLOCK:
            raise ValueError(
                f"the drop-in's blocks are {_DROP_IN_BLOCK}, not {self.block}; pass --block-size {_DROP_IN_BLOCK}"
            )
        if self.precision:
            raise ValueError("the drop-in takes no --precision; set SPARSETILE_ATTENTION_PRECISION instead")


@dataclass(frozen=True)
class Suite:
    title: str
    batches: dict[int, int]  # length: batch. Another length takes the batch and sparsities of the nearest.
    dtype: torch.dtype
    heads: int | None  # None: as many as make 2048 channels
    head_dims: tuple[int, ...] = (128,)
    causal: tuple[bool, ...] = (False,)
    kv_heads: int | None = None
    sparsities: dict[int, tuple[float, ...]] | None = None
    blocks: tuple[int, ...] = (128,)
    pattern_per_head: bool = False
    masks: int = 1
    entry: Entry = "attention"
    value_dims: dict[int, int] | None = None  # head dim: that of the values, where it differs
    pair_masks: tuple[str | None, ...] = (None,)
    biases: tuple[str | None, ...] = (None,)
    row_blocks: int | None = None
    peers: tuple[str, ...] = ()  # If set, only these families and `cpu_peers` can race, and a GPU runs these.
    cpu_peers: tuple[str, ...] = ("sdpa",)


SUITES = {
    "core": Suite(
        "Block-sparse attention",
        batches={2048: 8, 8192: 8, 32768: 2},
        dtype=torch.float16,
        heads=32,
        causal=(True,),
        sparsities={2048: (0.0, 0.5, 0.9)},
    ),
    "video": Suite(
        "Block-sparse attention",
        batches={8192: 1, 32768: 1},
        dtype=torch.bfloat16,
        heads=24,
        sparsities={8192: (0.75,), 32768: (0.9,)},
        blocks=(64, 128),
        pattern_per_head=True,
    ),
    "sweep": Suite(
        "Block-sparse attention",
        batches={1024 << doublings: 8 for doublings in range(7)},
        dtype=torch.float16,
        heads=32,
        causal=(True,),
        sparsities={1024: tuple(step / 20 for step in range(20))},
        masks=3,
        entry="drop-in",
    ),
    "dense": Suite(
        "Dense attention",
        batches={1024: 16, 4096: 4, 16384: 1},
        dtype=torch.bfloat16,
        heads=None,
        head_dims=(64, 128),
        causal=(False, True),
    ),
    "dense-int8": Suite(
        "Dense attention",
        batches={4096: 8, 16384: 2, 32768: 1},
        dtype=torch.bfloat16,
        heads=None,
        head_dims=(64, 128),
        causal=(False, True),
    ),
    "masks": Suite(
        "Masks that cut through blocks",
        batches={LENGTH: 1},
        dtype=torch.bfloat16,
        heads=16,
        pair_masks=tuple(MASKS),
        peers=("flex-triton", "flex-fa4"),
    ),
    "wide-heads": Suite(
        "Wide heads",
        batches={8192: 2},
        dtype=torch.bfloat16,
        heads=16,
        head_dims=(256, 192),
        causal=(False, True),
        value_dims={192: 128},
        peers=("fa4", "cudnn"),
    ),
    "bias": Suite(
        "Bias and key padding", batches={4096: 2}, dtype=torch.bfloat16, heads=16, biases=BIASES, peers=("cudnn",)
    ),
    "long-masks": Suite(
        "A long mask as one sequence",
        batches={32768: 32},
        dtype=torch.bfloat16,
        heads=4,
        causal=(True,),
        blocks=(128, 64),
        entry="one sequence",
        row_blocks=8,
        peers=("batched",),
        cpu_peers=("batched",),
    ),
    "decode": Suite(
        "Decoding one token",
        batches={131072: 1, 4096: 64},
        dtype=torch.bfloat16,
        heads=32,
        kv_heads=8,
        entry="attention_with_cache",
    ),
    "selection": Suite(
        "Block selection", batches={65536: 1}, dtype=torch.bfloat16, heads=32, kv_heads=8, causal=(True,)
    ),
}


def _for_cpu(suite: Suite) -> Suite:
    grouped = suite.kv_heads is not None
    return replace(
        suite,
        batches={2048: 4} if suite.row_blocks else {1024: 1, 2048: 1},
        dtype=torch.float32,
        heads=8 if grouped else 2,
        kv_heads=2 if grouped else None,
        head_dims=suite.head_dims if suite.value_dims else (64,),
    )


def _nearest(table: dict[int, Any], length: int) -> Any:
    return table[min(table, key=lambda known: abs(math.log(known / length)))]


def build_cases(
    suite: str,
    device: torch.device,
    *,
    lengths: Sequence[int] = (),
    sparsities: Sequence[float] = (),
    head_dims: Sequence[int] = (),
    blocks: Sequence[int] = (),
    pair_masks: Sequence[str] = (),
    biases: Sequence[str] = (),
    causal: bool | None = None,
    **fields: Any,
) -> list[Case]:
    """A suite's cases, small ones on a CPU. The arguments, and any `Case` field that is not None, replace its own.

    Cases that can share q, k and v are neighbours.
    """
    chosen = SUITES[suite] if device.type == "cuda" else _for_cpu(SUITES[suite])
    replaced = {name: value for name, value in fields.items() if value is not None}
    cases = []
    for head_dim, length, is_causal, block, mask, bias in itertools.product(
        head_dims or chosen.head_dims,
        lengths or chosen.batches,
        chosen.causal if causal is None else (causal,),
        blocks or chosen.blocks,
        pair_masks or chosen.pair_masks,
        biases or chosen.biases,
    ):
        case = Case(
            batch=_nearest(chosen.batches, length),
            length=length,
            heads=chosen.heads or max(1, 2048 // head_dim),
            head_dim=head_dim,
            dtype=chosen.dtype,
            causal=is_causal,
            kv_heads=chosen.kv_heads,
            block=block,
            pattern_per_head=chosen.pattern_per_head,
            masks=chosen.masks,
            entry=chosen.entry,
            value_dim=chosen.value_dims.get(head_dim, head_dim) if chosen.value_dims else None,
            mask=mask,
            bias=bias,
            row_blocks=chosen.row_blocks,
        )
        levels = (sparsities or _nearest(chosen.sparsities, length)) if chosen.sparsities else (None,)
        cases += [replace(case, sparsity=level, **replaced) for level in levels]
    for case in cases:
        case.check()
    return cases


class Tensors(NamedTuple):
    """All are `(batch, tokens, heads, channels)`, and unit normal unless the case has other `inputs`."""

    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor | None


def random_tensors(case: Case, device: torch.device) -> Tensors:
    generator = torch.Generator(device).manual_seed(0)

    def draw(tokens: int, heads: int, channels: int) -> Tensor:
        shape = (case.batch, tokens, heads, channels)
        return torch.randn(shape, dtype=case.dtype, device=device, generator=generator)

    of_queries, of_keys = (case.queries, case.heads), (case.length, case.key_heads)
    sizes = ((*of_queries, case.head_dim), (*of_keys, case.head_dim), (*of_keys, case.value_channels))
    q, k, v = (draw(*size).requires_grad_(case.gradients) for size in sizes)
    if case.inputs == "outlier-keys":
        k[..., :4] *= 4
        k[..., 4:8] += 20
    elif case.inputs == "offset-values":
        v += 1
    return Tensors(q, k, v, draw(*of_queries, case.value_channels) if case.gradients else None)


def random_keep(case: Case, device: torch.device, seed: int = 0) -> Tensor | None:
    """Bool `(batch or 1, heads or 1, blocks, blocks)`.

    Each row keeps `max(1, int(density * visible))` random blocks, or up to `row_blocks` of them.
    """
    if case.sparsity is None and case.row_blocks is None:
        return None
    blocks = -(-case.length // case.block)
    columns = torch.arange(blocks, device=device)
    visible = (columns + 1 if case.causal else torch.full_like(columns, blocks))[:, None]
    if case.sparsity is None:
        counts, shape = visible.clamp(max=case.row_blocks), (case.batch, case.heads, blocks, blocks)
    else:
        counts = (visible.double() * (1 - case.sparsity) + 1e-9).long().clamp(min=1)
        shape = (1, case.heads if case.pattern_per_head else 1, blocks, blocks)
    draws = torch.rand(shape, device=device, generator=torch.Generator(device).manual_seed(seed))
    order = draws.masked_fill(columns >= visible, 2.0).argsort(-1)
    return torch.zeros(shape, dtype=torch.bool, device=device).scatter(-1, order, (columns < counts).expand(shape))


def _bias(case: Case, device: torch.device) -> Tensor | None:
    """Unit normal `(1, heads, length, length)`, or bool `(batch, 1, 1, length)` that hides the last keys."""
    if case.bias == "float":
        shape, generator = (1, case.heads, case.length, case.length), torch.Generator(device).manual_seed(1)
        return torch.randn(shape, dtype=case.dtype, device=device, generator=generator)
    if case.bias == "padding":
        kept = torch.arange(case.length, device=device) < max(1, case.length - _PADDING)
        return kept.repeat(case.batch, 1, 1, 1)
    return None


@dataclass(frozen=True, eq=False)
class Problem:
    case: Case
    tensors: Tensors
    keep: Tensor | None  # as from `random_keep`; nothing above the diagonal if the case is causal
    pairs: PairMask | None = None
    bias: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.tensors.q.device

    def for_every_head(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that is laid out like `keep`, with a plane for each sequence and head."""
        return tensor.expand(self.case.batch, self.case.heads, *tensor.shape[2:]).contiguous()

    def sparsity(self) -> float:
        """The share of the visible blocks that is skipped."""
        if self.keep is None:
            return 0.0
        planes, blocks = self.keep.shape[:2].numel(), self.keep.shape[3]
        visible = blocks * (blocks + 1) / 2 if self.case.causal else blocks * blocks
        return 1 - int(self.keep.sum()) / planes / visible

    def work(self) -> Work:
        case = self.case
        pairs, keys_read = self._pairs_and_keys_read()
        channels = case.head_dim + case.value_channels  # of q and out, and of k and v
        flops = 2 * channels * pairs * case.batch * case.heads
        rows = case.batch * (case.queries * case.heads + keys_read * case.key_heads)
        moved = rows * channels * case.dtype.itemsize * _BYTES_OVER_FORWARD[case.passes]
        moved += 0 if self.bias is None else self.bias.nbytes
        return Work(flops * _FLOPS_OVER_FORWARD[case.passes], moved, *self._operands())

    def _operands(self) -> tuple[torch.dtype, bool]:
        """What our two GEMMs multiply, as in `Work`. A CPU is no faster for a lower precision."""
        if not self.tensors.q.is_cuda:
            return self.case.dtype, False
        precision = operand_precision(self.case.precision, self.tensors.q)
        return _OPERANDS[precision], precision == "tf32"

    def _pairs_and_keys_read(self) -> tuple[float, float]:
        """For one head. A causal diagonal block counts half."""
        case = self.case
        if self.pairs:
            return int(self.pairs.pairs_in_blocks(case.length, case.block, self.device).sum()), case.length
        if self.keep is None:
            keys = int(self.bias[0].sum()) if self.bias is not None and case.bias == "padding" else case.length
            return case.queries * keys / (2 if case.causal else 1), keys
        starts = torch.arange(0, case.length, case.block, dtype=torch.float64, device=self.device)
        sizes = (case.length - starts).clamp(max=case.block)
        areas = sizes[:, None] * sizes
        if case.causal:
            areas.diagonal().div_(2)
        planes = self.keep.shape[:2].numel()
        return float((self.keep.sum((0, 1)) * areas).sum()) / planes, float((self.keep.any(-2) * sizes).sum()) / planes


def make_problem(case: Case, device: torch.device, seed: int = 0, tensors: Tensors | None = None) -> Problem:
    tensors = tensors or random_tensors(case, device)
    pairs = pair_mask(case.mask, case.length, device) if case.mask else None
    return Problem(case, tensors, random_keep(case, device, seed), pairs, _bias(case, device))


class Workspace:
    """Makes problems that share q, k and v for as long as their shape stays the same."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._held: dict[tuple[object, ...], Tensors] = {}

    def problem(self, case: Case, seed: int = 0) -> Problem:
        sizes = (case.batch, case.queries, case.length, case.heads, case.key_heads, case.head_dim, case.value_channels)
        key = (*sizes, case.dtype, case.gradients, case.inputs)
        if key not in self._held:
            self._held.clear()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
            self._held[key] = random_tensors(case, self.device)
        return make_problem(case, self.device, seed, self._held[key])

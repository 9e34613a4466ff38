"""The cases of each suite."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from sparsetile.bench.limits import dtype_name
from sparsetile.bench.results import Record

Passes = Literal["forward", "backward", "forward+backward"]
Entry = Literal["attention", "drop-in", "attention_with_cache"]

_DROP_IN_BLOCK = 128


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
    entry: Entry = "attention"  # With a cache there is one query for each sequence.
    passes: Passes = "forward"
    dropout: float = 0.0
    precision: str | None = None

    @property
    def queries(self) -> int:
        return 1 if self.entry == "attention_with_cache" else self.length

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def gradients(self) -> bool:
        return self.passes != "forward"

    def dense(self) -> "Case":
        return replace(self, sparsity=None, block=128, pattern_per_head=False, masks=1, entry="attention")

    def parameters(self) -> Record:
        record: Record = {"pass": self.passes, "through": self.entry, "batch": self.batch, "length": self.length}
        record |= {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        record |= {"dtype": dtype_name(self.dtype), "causal": self.causal}
        if self.sparsity is not None:
            record |= {"block": self.block, "pattern_per_head": self.pattern_per_head, "target_sparsity": self.sparsity}
        return record | {"dropout": self.dropout or None, "precision": self.precision}

    def check(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"--heads ({self.heads}) must be a multiple of --kv-heads ({self.key_heads})")
        if self.entry == "drop-in":
            self.check_drop_in()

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
        batches={1024: 1, 2048: 1},
        dtype=torch.float32,
        heads=8 if grouped else 2,
        kv_heads=2 if grouped else None,
        head_dims=(64,),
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
    causal: bool | None = None,
    **fields: Any,
) -> list[Case]:
    """A suite's cases, small ones on a CPU. The arguments, and any `Case` field that is not None, replace its own.

    Cases that can share q, k and v are neighbours.
    """
    chosen = SUITES[suite] if device.type == "cuda" else _for_cpu(SUITES[suite])
    replaced = {name: value for name, value in fields.items() if value is not None}
    cases = []
    for head_dim, length, is_causal, block in itertools.product(
        head_dims or chosen.head_dims,
        lengths or chosen.batches,
        chosen.causal if causal is None else (causal,),
        blocks or chosen.blocks,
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
        )
        levels = (sparsities or _nearest(chosen.sparsities, length)) if chosen.sparsities else (None,)
        cases += [replace(case, sparsity=level, **replaced) for level in levels]
    for case in cases:
        case.check()
    return cases

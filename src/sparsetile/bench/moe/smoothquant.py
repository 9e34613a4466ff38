"""`moe_smoothquant` as a job for the runner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.moe.routing import check_topk, route
from sparsetile.bench.peers import as_peer
from sparsetile.bench.results import Record, Report, Status, describe
from sparsetile.bench.runner import CheckFailedError, Job, Trial
from sparsetile.bench.timing import Call
from sparsetile.ops.moe.call import QuantCall
from sparsetile.ops.moe.hopper.launch import table_slice
from sparsetile.ops.moe.smoothquant import backend_name
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.numerics import LARGEST

Result = tuple[Tensor, Tensor]

_SCALE_TOLERANCE, _LEAST_EQUAL = 1e-5, 0.999
_VALUES_A_STEP = 2**22


@dataclass(frozen=True)
class Case:
    tokens: int
    hidden: int
    experts: int
    topk: int
    stride: int  # between the rows of x, and of q
    source: torch.dtype
    target: torch.dtype
    validate: bool
    warmup: int
    repeats: int

    def __post_init__(self) -> None:
        check_topk(self.topk, self.experts)
        if self.stride < self.hidden:
            raise ValueError(f"--stride must be at least the hidden size {self.hidden}, got {self.stride}")

    def parameters(self) -> Record:
        record = dict(vars(self))
        return record | {"input": dtype_name(record.pop("source")), "output": dtype_name(record.pop("target"))}

    def work(self) -> Work:
        """Counts x once, one smooth row for each of the top k, and the scales and q. There is no matrix product."""
        slots = self.tokens * self.topk
        read = (self.source.itemsize * self.tokens + 4 * self.topk) * self.hidden
        return Work(0, read + slots * (4 + self.hidden), torch.float32)


def plain(x: Tensor, smooth: Tensor, ids: Tensor, dtype: torch.dtype) -> Result:
    """The formula in PyTorch, for valid ids."""
    y = (x.float() * smooth[ids.T]).flatten(0, 1)
    scales = y.abs().amax(1) / LARGEST[dtype]
    steps = y / torch.where(scales > 0, scales, 1.0)[:, None]
    return (steps.round() if dtype == torch.int8 else steps).to(dtype), scales


def _ranks(q: Tensor) -> Tensor:
    """Numbers the values of q's type in order, so that neighbours differ by 1."""
    codes = q.view(torch.int8).short()
    return codes if q.dtype == torch.int8 else (codes & 0x7F) * codes.sign()


def check(result: Result, x: Tensor, smooth: Tensor, ids: Tensor) -> None:
    """Compares every value with the CPU's."""
    (tokens, hidden), topk, smooth = x.shape, ids.shape[1], smooth.cpu()
    q, scales = result[0].unflatten(0, (topk, tokens)), result[1].view(topk, tokens)
    unequal, step = 0, max(1, _VALUES_A_STEP // (topk * hidden))
    for first in range(0, tokens, step):
        part, where = slice(first, first + step), f"among tokens {first} to {min(first + step, tokens) - 1}"
        want_q, want_scales = plain(x[part].cpu(), smooth, ids[part].cpu(), q.dtype)
        if not torch.allclose(scales[:, part].cpu().flatten(), want_scales, rtol=_SCALE_TOLERANCE, atol=0):
            raise CheckFailedError(f"a scale {where} is off by more than {_SCALE_TOLERANCE:g} of its size")
        distances = (_ranks(q[:, part].cpu()).flatten(0, 1) - _ranks(want_q)).abs()
        if distances.max() > 1:
            raise CheckFailedError(f"a value {where} is off by {int(distances.max())} steps")
        unequal += int(distances.count_nonzero())
    if unequal > (1 - _LEAST_EQUAL) * q.numel():
        raise CheckFailedError(f"{1 - unequal / q.numel():.3%} of the values are equal, below {_LEAST_EQUAL:.1%}")


def make_trial(case: Case, device: torch.device, peers: Sequence[str]) -> Trial:
    generator, rows = torch.Generator(device).manual_seed(0), case.tokens * case.topk
    x = torch.empty(case.tokens, case.stride, dtype=case.source, device=device)
    x = x.uniform_(-0.5, 0.5, generator=generator)[:, : case.hidden]
    smooth = torch.empty(case.experts, case.hidden, device=device).uniform_(0.001, 0.5, generator=generator)
    ids, _ = route(case.tokens, case.experts, case.topk, generator)
    out = x.new_zeros(rows, case.stride, dtype=case.target)[:, : case.hidden], smooth.new_zeros(rows)

    def prepare(function: Callable[..., Result]) -> Call:
        call = partial(function, x, smooth, ids, dtype=case.target)
        result = call()
        if case.validate:
            check(result, x, smooth, ids)
        for _ in range(case.warmup):
            call()
        return call

    return Trial(
        backend=backend_name(QuantCall(x, smooth, ids, *out, forced_backend())),
        work=case.work(),
        ours=partial(prepare, partial(sparsetile.moe_smoothquant, out=out)),
        peers={name: partial(prepare, as_peer(name, plain)) for name in peers},
    )


def make_job(case: Case, device: torch.device, peers: Sequence[str]) -> Job:
    return Job(case.parameters(), [partial(make_trial, case, device, peers)])


def _kernel_name(backend: str, record: Mapping[str, Any]) -> str:
    if backend == "hopper":
        by_token = table_slice(*(record[name] for name in ("tokens", "topk", "experts", "hidden")))
        return f"smoothquant by {'token' if by_token else 'expert'} (CUDA C++)"
    return "smoothquant (Triton)" if backend == "portable" else "PyTorch operators"


class VerdictReport(Report):
    """Adds to each row the check's verdict, the kernel's name and the time in microseconds."""

    def records(self) -> list[Record]:
        records = super().records()
        for row, record in zip(self.rows, records, strict=True):
            checked = row.status == Status.OK and row.parameters["validate"]
            record["verdict"] = "failed" if row.status == Status.WRONG else "passed" if checked else "not checked"
            if row.measurement:
                record |= {"kernel": _kernel_name(row.measurement.backend, record), "us": row.measurement.ours.ms * 1e3}
        return records


def verdicts(report: Report) -> list[str]:
    """A line for each row of a `VerdictReport`."""
    varying = report.varying_parameters()
    return [
        (f"{describe(record, varying)}: " if varying else "")
        + ("{kernel}: {us:.1f} us, {gbps:.1f} GB/s, " if "us" in record else "").format_map(record)
        + f"validation: {record['verdict']}"
        for record in report.records()
    ]

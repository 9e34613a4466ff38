"""The benchmarks of MoE smooth-quant and of the layer built on it. The peers are PyTorch's operators, and DeepGEMM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import sparsetile
from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.results import Record, Report, Status, describe
from sparsetile.bench.runner import (
    NEEDS_A_GPU,
    CheckFailedError,
    Job,
    NotApplicableError,
    Trial,
    as_peer,
    check_norm,
    why_missing,
)
from sparsetile.bench.timing import Call
from sparsetile.ops.moe.hopper.smoothquant import goes_by_token
from sparsetile.runtime.numerics import LARGEST

Result = tuple[Tensor, Tensor]

FAMILIES = ("compiled", "eager")
LAYER_FAMILIES = (*FAMILIES, "deepgemm")
LAYER_SIZES = [(4096, 1536, 32, 5), (2048, 768, 128, 8)]
"""Hidden, intermediate, experts and top-k. The second is Qwen3-30B-A3B's."""

_SCALE_TOLERANCE, _LEAST_EQUAL = 1e-5, 0.999
_VALUES_A_STEP = 2**22
# Of a token's result, relative to its size. On these inputs the types' own errors average under half of this.
# In int8 a token with one large inner value errs more, and the worst of 16,384 reaches 5 to 6.5%.
_TOLERANCES = {torch.bfloat16: 0.015, torch.int8: 0.08, torch.float8_e4m3fn: 0.15}
_CALIBRATION_TOKENS = 64
_DEEPGEMM, _DEEPGEMM_BLOCK, _DEEPGEMM_TOLERANCE = "DeepGEMM's GEMMs alone", 128, 0.01


def default_families(device: torch.device) -> tuple[str, ...]:
    """Compiling for a CPU needs a C++ compiler, so there it has to be asked for."""
    return ("compiled",) if device.type == "cuda" else ("eager",)


def default_layer_families(device: torch.device) -> tuple[str, ...]:
    return (*default_families(device), "deepgemm") if device.type == "cuda" else default_families(device)


def _check_topk(topk: int, experts: int) -> None:
    if topk > experts:
        raise ValueError(f"--topk {topk} needs at least as many experts, got --experts {experts}")


def _route(
    tokens: int, experts: int, topk: int, generator: torch.Generator, skew: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Distinct experts for each token, as int32, and weights that add up to 1. `skew` favours the first experts."""
    handicaps = skew * torch.arange(experts, device=generator.device).log1p()
    logits, ids = (torch.randn(tokens, experts, generator=generator, device=generator.device) - handicaps).topk(topk)
    return ids.int(), logits.softmax(1)


@dataclass(frozen=True)
class Smoothquant:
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
        _check_topk(self.topk, self.experts)
        if self.stride < self.hidden:
            raise ValueError(f"--stride must be at least the hidden size {self.hidden}, got {self.stride}")

    def parameters(self) -> Record:
        record = dict(vars(self))
        return record | {"input": dtype_name(record.pop("source")), "output": dtype_name(record.pop("target"))}

    def work(self) -> Work:
        """Counts x once, one smooth row for each of the top k, and the scales and q. There is no GEMM."""
        slots = self.tokens * self.topk
        read = (self.source.itemsize * self.tokens + 4 * self.topk) * self.hidden
        return Work(0, read + slots * (4 + self.hidden), torch.float32)


def _plain_smoothquant(x: Tensor, smooth: Tensor, ids: Tensor, dtype: torch.dtype) -> Result:
    """The formula in PyTorch, for valid ids."""
    y = (x.float() * smooth[ids.T]).flatten(0, 1)
    scales = y.abs().amax(1) / LARGEST[dtype]
    steps = y / torch.where(scales > 0, scales, 1.0)[:, None]
    return (steps.round() if dtype == torch.int8 else steps).to(dtype), scales


def _ranks(q: Tensor) -> Tensor:
    """Numbers the values of q's type in order, so that neighbours differ by 1."""
    codes = q.view(torch.int8).short()
    return codes if q.dtype == torch.int8 else (codes & 0x7F) * codes.sign()


def _check_smoothquant(result: Result, x: Tensor, smooth: Tensor, ids: Tensor) -> None:
    """Compares every value with the CPU's."""
    (tokens, hidden), topk, smooth = x.shape, ids.shape[1], smooth.cpu()
    q, scales = result[0].unflatten(0, (topk, tokens)), result[1].view(topk, tokens)
    unequal, step = 0, max(1, _VALUES_A_STEP // (topk * hidden))
    for first in range(0, tokens, step):
        part, where = slice(first, first + step), f"among tokens {first} to {min(first + step, tokens) - 1}"
        want_q, want_scales = _plain_smoothquant(x[part].cpu(), smooth, ids[part].cpu(), q.dtype)
        if not torch.allclose(scales[:, part].cpu().flatten(), want_scales, rtol=_SCALE_TOLERANCE, atol=0):
            raise CheckFailedError(f"a scale {where} is off by more than {_SCALE_TOLERANCE:g} of its size")
        distances = (_ranks(q[:, part].cpu()).flatten(0, 1) - _ranks(want_q)).abs()
        if distances.max() > 1:
            raise CheckFailedError(f"a value {where} is off by {int(distances.max())} steps")
        unequal += int(distances.count_nonzero())
    if unequal > (1 - _LEAST_EQUAL) * q.numel():
        raise CheckFailedError(f"{1 - unequal / q.numel():.3%} of the values are equal, below {_LEAST_EQUAL:.1%}")


def _smoothquant_trial(case: Smoothquant, device: torch.device, peers: Sequence[str]) -> Trial:
    generator, rows = torch.Generator(device).manual_seed(0), case.tokens * case.topk
    x = torch.empty(case.tokens, case.stride, dtype=case.source, device=device)
    x = x.uniform_(-0.5, 0.5, generator=generator)[:, : case.hidden]
    smooth = torch.empty(case.experts, case.hidden, device=device).uniform_(0.001, 0.5, generator=generator)
    ids, _ = _route(case.tokens, case.experts, case.topk, generator)
    out = x.new_zeros(rows, case.stride, dtype=case.target)[:, : case.hidden], smooth.new_zeros(rows)

    def prepare(function: Callable[..., Result]) -> Call:
        call = partial(function, x, smooth, ids, dtype=case.target)
        result = call()
        if case.validate:
            _check_smoothquant(result, x, smooth, ids)
        for _ in range(case.warmup):
            call()
        return call

    return Trial(
        work=case.work(),
        ours=partial(prepare, partial(sparsetile.moe_smoothquant, out=out)),
        peers={name: partial(prepare, as_peer(name, _plain_smoothquant)) for name in peers},
    )


def _verdict_columns(row: Record) -> Record:
    """The check's verdict, the kernel's name and the time in microseconds."""
    if row["status"] != Status.OK:
        return {"verdict": "failed" if row["status"] == Status.WRONG else "not checked"}
    kernel = f"smoothquant ({'Triton' if row['backend'] == 'portable' else row['backend'] + ' back end'})"
    if row["backend"] == "hopper":
        by_token = goes_by_token(*(row[name] for name in ("tokens", "topk", "experts", "hidden")))
        kernel = f"smoothquant by {'token' if by_token else 'expert'} (CUDA C++)"
    return {"verdict": "passed" if row["validate"] else "not checked", "kernel": kernel, "us": row["ms"] * 1e3}


def smoothquant_job(case: Smoothquant, device: torch.device, peers: Sequence[str]) -> Job:
    return Job(case.parameters(), [partial(_smoothquant_trial, case, device, peers)], more_columns=_verdict_columns)


def verdicts(report: Report) -> list[str]:
    """A line for each row of smooth-quant."""
    varying = report.varying_parameters()
    return [
        (f"{describe(row, varying)}: " if varying else "")
        + ("sparsetile's {kernel}: {us:.1f} us, {gbps:.1f} GB/s, " if "us" in row else "").format_map(row)
        + f"validation: {row['verdict']}"
        for row in report.rows
    ]


@dataclass(frozen=True)
class Layer:
    hidden: int
    intermediate: int
    experts: int
    topk: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        _check_topk(self.topk, self.experts)

    def work(self, ids: Tensor) -> Work:
        """Counts the weights of the experts that are used, x and the result."""
        weights = 3 * self.hidden * self.intermediate
        return Work(2 * ids.numel() * weights, len(ids.unique()) * weights + 4 * len(ids) * self.hidden, self.dtype)


class Model(NamedTuple):
    gate_up: Tensor
    down: Tensor
    layer: sparsetile.QuantizedExperts


def make_model(shape: Layer, device: torch.device) -> Model:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*sizes: int, deviation: float) -> Tensor:
        return torch.empty(sizes, dtype=torch.bfloat16, device=device).normal_(0, deviation, generator=generator)

    gate_up = normal(shape.experts, 2 * shape.intermediate, shape.hidden, deviation=shape.hidden**-0.5)
    down = normal(shape.experts, shape.hidden, shape.intermediate, deviation=shape.intermediate**-0.5)
    everywhere = torch.arange(shape.experts, device=device).expand(_CALIBRATION_TOKENS, -1)
    calibration = [(normal(_CALIBRATION_TOKENS, shape.hidden, deviation=1), everywhere)]
    return Model(gate_up, down, sparsetile.QuantizedExperts.from_float(gate_up, down, calibration, dtype=shape.dtype))


def _grouped(gate_up: Tensor, down: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The peer: the same layer in bf16, on PyTorch's grouped GEMM. Like ours, it never waits for the host."""
    experts, order = ids.flatten().sort()
    numbers = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, 1)
    parts = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    return (parts[places.view(ids.shape)] * weights[..., None]).sum(1).to(x.dtype)


def _plain_layer(model: Model, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The float layer in fp32, expert by expert."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero().T
        gate, up = (x[tokens].float() @ model.gate_up[expert].float().T).chunk(2, 1)
        part = (functional.silu(gate) * up) @ model.down[expert].float().T
        out.index_add_(0, tokens, part * weights[tokens, slots, None])
    return out


def _check_layer(result: Tensor, want: Tensor, tolerance: float) -> None:
    """A token that happens to be small is held to the error of a typical one."""
    sizes = want.norm(dim=1)
    errors = ((result - want).norm(dim=1) / sizes.clamp(min=sizes.square().mean().sqrt())).nan_to_num(torch.inf)
    if errors.max() > tolerance:
        raise CheckFailedError(f"token {int(errors.argmax())} is off by {errors.max():.1%}, above {tolerance:.1%}")


def _deepgemm(model: Model, ids: Tensor) -> Call:
    """The layer's two GEMMs in fp8, on random rows that are already sorted, padded and quantised."""
    experts, hidden, intermediate = model.down.shape
    if reason := why_missing("deep_gemm", "--no-build-isolation git+https://github.com/deepseek-ai/DeepGEMM"):
        raise NotApplicableError(reason)
    if not ids.is_cuda:
        raise NotApplicableError(NEEDS_A_GPU)
    if (hidden | intermediate) % _DEEPGEMM_BLOCK:
        raise NotApplicableError(f"needs sizes that are multiples of {_DEEPGEMM_BLOCK}")
    import deep_gemm

    blocks = -(-ids.flatten().bincount(minlength=experts) // _DEEPGEMM_BLOCK)
    owners = torch.arange(experts, dtype=torch.int32, device=ids.device).repeat_interleave(blocks * _DEEPGEMM_BLOCK)

    def product(floats: Tensor) -> Call:
        _, outputs, inputs = floats.shape
        rows = floats.new_empty(len(owners), inputs).normal_().to(torch.float8_e4m3fn)
        weight, out = (floats * inputs**0.5).to(rows.dtype), floats.new_empty(len(owners), outputs)
        ones = partial(torch.ones, device=ids.device)
        row_scales = ones(inputs // _DEEPGEMM_BLOCK, len(owners)).T
        weight_scales = ones(experts, outputs // _DEEPGEMM_BLOCK, inputs // _DEEPGEMM_BLOCK)
        call = partial(
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (rows, row_scales), (weight, weight_scales), out, owners
        )
        call()
        last = slice(-_DEEPGEMM_BLOCK, None)
        check_norm(out[last], rows[last].float() @ weight[int(owners[-1])].float().T, _DEEPGEMM_TOLERANCE)
        return call

    first, second = product(model.gate_up), product(model.down)
    return lambda: (first(), second())


def layer_trial(shape: Layer, model: Model, tokens: int, peers: Sequence[str], skew: float = 0.0) -> Trial:
    generator = torch.Generator(model.down.device).manual_seed(1)
    x = model.down.new_empty(tokens, shape.hidden).normal_(generator=generator)
    ids, weights = _route(tokens, shape.experts, shape.topk, generator, skew)
    want = _plain_layer(model, x, ids, weights)

    def prepare(function: Callable[..., Tensor], dtype: torch.dtype) -> Call:
        call = partial(function, x, ids, weights)
        _check_layer(call(), want, _TOLERANCES[dtype])
        return call

    def prepare_peer(name: str) -> Call:
        return prepare(partial(as_peer(name, _grouped), model.gate_up, model.down), torch.bfloat16)

    rivals = {f"bf16 {name}": partial(prepare_peer, name) for name in peers if name in FAMILIES}
    if "deepgemm" in peers:
        rivals[_DEEPGEMM] = partial(_deepgemm, model, ids)
    return Trial(work=shape.work(ids), ours=partial(prepare, model.layer, shape.dtype), peers=rivals)


def layer_jobs(
    shape: Layer, lengths: Sequence[int], skew: float, device: torch.device, peers: Sequence[str]
) -> list[Job]:
    model = cache(partial(make_model, shape, device))

    def trial(tokens: int) -> Trial:
        return layer_trial(shape, model(), tokens, peers, skew)

    shared = vars(shape) | {"dtype": dtype_name(shape.dtype), "skew": skew}
    return [Job({"tokens": tokens} | shared, [partial(trial, tokens)]) for tokens in lengths]

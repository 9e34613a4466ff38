"""`QuantizedExperts` as jobs for the runner, against the same layer in bf16 on PyTorch's grouped product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sparsetile import QuantizedExperts
from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.moe.routing import check_topk, route
from sparsetile.bench.peers import as_peer
from sparsetile.bench.runner import CheckFailedError, Job, Trial
from sparsetile.bench.timing import Call
from sparsetile.ops.moe.experts import backend_name

# Of a token's result, relative to its size. On these inputs the types' own errors average under half of this.
_TOLERANCES = {torch.bfloat16: 0.015, torch.int8: 0.06, torch.float8_e4m3fn: 0.15}
_CALIBRATION_TOKENS = 64


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    experts: int
    topk: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        check_topk(self.topk, self.experts)

    def work(self, ids: Tensor) -> Work:
        """Counts the weights of the experts that are used, x and the result."""
        weights = 3 * self.hidden * self.intermediate
        return Work(2 * ids.numel() * weights, len(ids.unique()) * weights + 4 * len(ids) * self.hidden, self.dtype)


class Model(NamedTuple):
    gate_up: Tensor
    down: Tensor
    layer: QuantizedExperts


def make_model(shape: Shape, device: torch.device) -> Model:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*sizes: int, deviation: float) -> Tensor:
        return torch.empty(sizes, dtype=torch.bfloat16, device=device).normal_(0, deviation, generator=generator)

    gate_up = normal(shape.experts, 2 * shape.intermediate, shape.hidden, deviation=shape.hidden**-0.5)
    down = normal(shape.experts, shape.hidden, shape.intermediate, deviation=shape.intermediate**-0.5)
    everywhere = torch.arange(shape.experts, device=device).expand(_CALIBRATION_TOKENS, -1)
    calibration = [(normal(_CALIBRATION_TOKENS, shape.hidden, deviation=1), everywhere)]
    return Model(gate_up, down, QuantizedExperts.from_float(gate_up, down, calibration, dtype=shape.dtype))


def grouped(gate_up: Tensor, down: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The peer. Like ours, it never waits for the host."""
    experts, order = ids.flatten().sort()
    numbers = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, 1)
    parts = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    return (parts[places.view(ids.shape)] * weights[..., None]).sum(1).to(x.dtype)


def reference(model: Model, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The float layer in fp32, expert by expert."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero().T
        gate, up = (x[tokens].float() @ model.gate_up[expert].float().T).chunk(2, 1)
        part = (functional.silu(gate) * up) @ model.down[expert].float().T
        out.index_add_(0, tokens, part * weights[tokens, slots, None])
    return out


def check(result: Tensor, want: Tensor, tolerance: float) -> None:
    """A token that happens to be small is held to the error of a typical one."""
    sizes = want.norm(dim=1)
    errors = ((result - want).norm(dim=1) / sizes.clamp(min=sizes.square().mean().sqrt())).nan_to_num(torch.inf)
    if errors.max() > tolerance:
        raise CheckFailedError(f"token {int(errors.argmax())} is off by {errors.max():.1%}, above {tolerance:.1%}")


def make_trial(shape: Shape, model: Model, tokens: int, peers: Sequence[str]) -> Trial:
    generator = torch.Generator(model.down.device).manual_seed(1)
    x = model.down.new_empty(tokens, shape.hidden).normal_(generator=generator)
    ids, weights = route(tokens, shape.experts, shape.topk, generator)
    want = reference(model, x, ids, weights)

    def prepare(function: Callable[..., Tensor], dtype: torch.dtype) -> Call:
        call = partial(function, x, ids, weights)
        check(call(), want, _TOLERANCES[dtype])
        return call

    def prepare_peer(name: str) -> Call:
        return prepare(partial(as_peer(name, grouped), model.gate_up, model.down), torch.bfloat16)

    return Trial(
        backend=backend_name(model.layer._call(x, ids, weights)),
        work=shape.work(ids),
        ours=partial(prepare, model.layer, shape.dtype),
        peers={f"bf16 {name}": partial(prepare_peer, name) for name in peers},
    )


def make_jobs(shape: Shape, lengths: Sequence[int], device: torch.device, peers: Sequence[str]) -> list[Job]:
    model = cache(partial(make_model, shape, device))

    def trial(tokens: int) -> Trial:
        return make_trial(shape, model(), tokens, peers)

    shared = vars(shape) | {"dtype": dtype_name(shape.dtype)}
    return [Job({"tokens": tokens} | shared, [partial(trial, tokens)]) for tokens in lengths]

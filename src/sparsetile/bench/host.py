"""What an eager call costs the host, beside a call of PyTorch's own. Only public functions are timed."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import sparsetile
from sparsetile.bench import moe
from sparsetile.bench.generation import Models
from sparsetile.bench.limits import Work
from sparsetile.bench.results import Record
from sparsetile.bench.runner import Job, Trial, check_norm
from sparsetile.bench.timing import Loop

FAMILIES = ("pytorch",)
DISTRIBUTIONS = ("transformers",)

_TOKENS, _HEADS, _KV_HEADS, _HEAD_DIM = 256, 8, 2, 128
_TOLERANCE = 0.02  # of a result's norm. bf16 rounds each value by up to 0.004 of its size.

_check = partial(check_norm, tolerance=_TOLERANCE)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The formula in fp32, on `(batch, tokens, heads, head_dim)`."""
    k, v = (t.float().repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k) * q.shape[3] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)


class Contenders:
    """Each public method builds one contender's inputs, checks its result, and returns the loop to time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._dtype = torch.bfloat16 if self._on_gpu else torch.float32
        self._generator = torch.Generator(device).manual_seed(0)
        self._models = Models(device, self._wait)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device, generator=self._generator)

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)

    def _loop(self, calls: Iterator[Callable[[], object]], with_gpu: bool = False) -> Loop:
        """The calls are drawn before the clock starts. `with_gpu` keeps it running until the GPU has finished them."""

        def loop(count: int) -> float:
            drawn = list(itertools.islice(calls, count))
            self._wait()
            start = time.perf_counter()
            for call in drawn:
                call()
            if with_gpu:
                self._wait()
            return time.perf_counter() - start

        return loop

    def _repeated(self, call: Callable[[], Tensor], want: Tensor, with_gpu: bool = False) -> Loop:
        for _ in range(2):  # The second call takes the path that is timed: it finds its plan in the cache.
            _check(call(), want)
        return self._loop(itertools.repeat(call), with_gpu)

    def _causal_attention(self, kernel: Callable[..., Tensor], lay_out: Callable[..., Tensor], backward: bool) -> Loop:
        """`lay_out` views `(batch, tokens, heads, head_dim)` as the kernel takes it, outside the timed call."""
        *inputs, grad = (self._normal(1, _TOKENS, _HEADS, _HEAD_DIM) for _ in range(4))
        q, k, v = exact = [t.float().detach().requires_grad_() for t in inputs]
        want = _plain_attention(q, k, v, causal=True)
        inputs = [lay_out(t).requires_grad_(backward) for t in inputs]
        if not backward:
            return self._repeated(partial(kernel, *inputs), lay_out(want))
        wanted, grad = torch.autograd.grad(want, exact, grad.float()), lay_out(grad)

        def both_passes() -> tuple[Tensor, ...]:
            return torch.autograd.grad(kernel(*inputs), inputs, grad)

        for _ in range(2):
            _check(torch.stack(both_passes()), torch.stack([lay_out(t) for t in wanted]))
        return self._loop(itertools.repeat(both_passes))

    def attention(self, backward: bool = False, masked: bool = False) -> Loop:
        keep = torch.ones(_TOKENS // 128, _TOKENS // 128, dtype=torch.bool, device=self._device)
        options: dict[str, Any] = {"block_mask": sparsetile.BlockMask.from_dense(keep)} if masked else {}
        return self._causal_attention(partial(sparsetile.attention, causal=True, **options), lambda t: t, backward)

    def attention_varlen(self) -> Loop:
        starts = torch.tensor([0, _TOKENS], dtype=torch.int32, device=self._device)

        def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return sparsetile.attention_varlen(q, k, v, starts, starts, _TOKENS, _TOKENS, causal=True)

        return self._causal_attention(kernel, lambda t: t[0], backward=False)

    def sdpa(self, backward: bool = False) -> Loop:
        kernel = partial(scaled_dot_product_attention, is_causal=True)
        return self._causal_attention(kernel, lambda t: t.transpose(1, 2), backward)

    def attention_with_cache(self, growing: bool = False, append: bool = False) -> Loop:
        """A growing cache is a new tensor in each call, one token longer, as transformers' default cache is."""
        q, first = self._normal(1, 1, _HEADS, _HEAD_DIM), 1024 if self._on_gpu else 64
        new: dict[str, Any] = {name: self._normal(1, 1, _KV_HEADS, _HEAD_DIM) for name in "kv"} if append else {}

        def step(length: int) -> partial[Tensor]:
            k_cache, v_cache = (self._normal(1, _KV_HEADS, length, _HEAD_DIM).transpose(1, 2) for _ in "kv")
            held = torch.full((1,), length - append, dtype=torch.int32, device=self._device)
            return partial(sparsetile.attention_with_cache, q, k_cache, v_cache, held, **new)

        calls = map(step, itertools.count(first + 1)) if growing else itertools.repeat(step(first))
        for call in itertools.islice(calls, 2):
            k, v = call.args[1:3]
            if append:
                k, v = torch.cat((k[:, :-1], new["k"]), 1), torch.cat((v[:, :-1], new["v"]), 1)
            _check(call(), _plain_attention(q, k, v, causal=False))
        return self._loop(calls)

    def softmax(self, ours: bool = True) -> Loop:
        x = self._normal(1, _HEADS, 64, 64)
        call = partial(sparsetile.softmax, x) if ours else partial(torch.softmax, x, -1)
        return self._repeated(call, x.double().softmax(-1))

    def experts(self) -> Loop:
        shape = moe.Layer(hidden=512, experts=8, topk=2, intermediate=256, dtype=torch.int8)
        trial = moe.layer_trial(shape, moe.make_model(shape, self._device), 16, peers=())
        trial.ours()
        return self._loop(itertools.repeat(trial.ours()))

    def linear(self, tokens: int, sparse: bool = True) -> Loop:
        side = 4096 if self._on_gpu else 256
        dense = nn.Linear(side, side, bias=False, device=self._device, dtype=torch.bfloat16).requires_grad_(False)
        sparsetile.prune_2_4(dense.weight.data, inplace=True)
        x, layer = self._normal(tokens, side).bfloat16(), sparsetile.SparseLinear.from_dense(dense) if sparse else dense
        return self._repeated(partial(layer, x), x.float() @ dense.weight.float().T, with_gpu=True)

    def generate(self, ours: bool = True, batch: int = 1, length: int = 2048) -> Loop:
        return self._models.with_attention(ours, batch, length)

    def generate_pruned(self, ours: bool = True) -> Loop:
        return self._models.with_layers("pruned", ours)

    def generate_experts(self, ours: bool = True) -> Loop:
        return self._models.with_layers("experts", ours)


class Case(NamedTuple):
    call: str
    case: str
    ours: Callable[[Contenders], Loop]
    peer: str
    theirs: Callable[[Contenders], Loop]
    loop: int = 25  # calls in a loop on a GPU


_C = Contenders
_SDPA, _SOFTMAX = ("SDPA", _C.sdpa), ("torch.softmax", partial(_C.softmax, ours=False))
_DECODE = _C.attention_with_cache
CASES = (
    Case("attention", "forward", _C.attention, *_SDPA),
    Case("attention", "block mask", partial(_C.attention, masked=True), *_SDPA),
    Case("attention", "with backward", partial(_C.attention, backward=True), "SDPA", partial(_C.sdpa, backward=True)),
    Case("attention_varlen", "forward", _C.attention_varlen, *_SDPA),
    Case("attention_with_cache", "same length", _DECODE, *_SDPA),
    Case("attention_with_cache", "new length", partial(_DECODE, growing=True), *_SDPA),
    Case("attention_with_cache", "same length, append", partial(_DECODE, append=True), *_SDPA),
    Case("attention_with_cache", "new length, append", partial(_DECODE, growing=True, append=True), *_SDPA),
    Case("softmax", "forward", _C.softmax, *_SOFTMAX),
    Case("QuantizedExperts", "int8", _C.experts, *_SOFTMAX),
    *(
        Case(
            "SparseLinear",
            f"{tokens} token{'s' * (tokens > 1)}",
            partial(_C.linear, tokens=tokens),
            "nn.Linear",
            partial(_C.linear, tokens=tokens, sparse=False),
        )
        for tokens in (1, 16, 17, 32, 64)
    ),
    *(
        Case(
            "generate",
            name,
            partial(_C.generate, batch=batch, length=length),
            "default attention",
            partial(_C.generate, ours=False, batch=batch, length=length),
            loop=8,
        )
        for name, batch, length in (("one step", 1, 2048), ("one step, batch of 8", 8, 4096))
    ),
    *(
        Case(call.__name__, name, call, "default layers", partial(call, ours=False), loop=8)
        for call, name in ((_C.generate_pruned, "one step, 2:4"), (_C.generate_experts, "one step, int8"))
    ),
)
CALLS = tuple(dict.fromkeys(case.call for case in CASES))


def _microseconds(row: Record) -> Record:
    columns = {"us": row["ms"] * 1e3} if "ms" in row else {}
    if peer := row.get("fastest_peer"):
        columns |= {"peer_us": row[f"{peer} ms"] * 1e3, "ours over peer": row["ms"] / row[f"{peer} ms"]}
    return columns


def make_jobs(calls: Sequence[str], device: torch.device, with_peers: bool) -> tuple[list[Job], dict[str, str]]:
    """The jobs of those of `CALLS`, or of all that can run here, and what is absent."""
    absent = {} if find_spec("transformers") else {"transformers": "is not installed (pip install transformers)"}
    barred = [call for call in calls or CALLS if absent and call.startswith("generate")]
    if calls and barred:
        raise ValueError(f"--calls {barred[0]} needs transformers: pip install transformers")
    chosen = [call for call in calls or CALLS if call not in barred]
    contenders = Contenders(device)

    def job(case: Case) -> Job:
        peers = {case.peer: partial(case.theirs, contenders)} if with_peers else {}
        trial = partial(Trial, Work(0, 0, torch.float32), partial(case.ours, contenders), peers)
        loop = case.loop if device.type == "cuda" else 2
        return Job({"call": case.call, "case": case.case}, [trial], loop=loop, more_columns=_microseconds)

    return [job(case) for case in CASES if case.call in chosen], {} if calls else absent

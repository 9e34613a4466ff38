"""Checks and races the kinds of attention on one step of a diffusion transformer."""

import gc
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.model.twins import twin
from sparsetile.bench.results import Record, Status
from sparsetile.bench.runner import CheckFailedError, failure, traced
from sparsetile.bench.timing import Effort, capturable_stream, race
from sparsetile.integrations.diffusers import SparseAttention, dense_attention, sparse_attention
from sparsetile.integrations.diffusers.installation import attention_layers
from sparsetile.integrations.diffusers.models import adapter_for
from sparsetile.ops.attention.selection.call import METHODS
from sparsetile.runtime.progress import progress

Switch = Callable[[Any], SparseAttention | None]

_DEFAULT, _BLOCK = "default", 128
_ALLOWED_ERRORS = {"exact": 0.02, "8 bits": 0.15}


class _Contender(NamedTuple):
    step: Callable[[], Tensor]
    setting: SparseAttention | None
    backend: str


def switches(tokens: int, density: float) -> dict[str, Switch]:
    """Random weights attend evenly, so every row of the mask keeps the fewest blocks that reach `density`."""
    found: dict[str, Switch] = {_DEFAULT: lambda model: None, "exact": dense_attention}
    found["8 bits"] = partial(dense_attention, precision="int8")
    top_k = max(math.ceil(round(density * math.ceil(tokens / _BLOCK), 6)), 1)
    for method in METHODS:
        sparse = partial(sparse_attention, method=method, top_k=top_k, block_size=_BLOCK)
        found |= {method: sparse, f"{method}, 8 bits": partial(sparse, precision="int8")}
    return found


def compare(model: Any, inputs: dict[str, Any], switches: Mapping[str, Switch], effort: Effort) -> dict[str, Record]:
    """Each contender's status and figures. An error ends only the contenders that it concerns."""
    device, ready, failures = inputs["hidden_states"].device, {}, {}
    with progress(len(switches) + 1) as starting, capturable_stream(device):
        reference = None
        for name, switch in switches.items():
            starting(f"checking {name}")
            try:
                contender, attended = _prepare(twin(model), inputs, switch)
                reference = attended if name == _DEFAULT else reference
                if reference is not None and name in _ALLOWED_ERRORS:
                    _check(attended, reference, _ALLOWED_ERRORS[name])
                ready[name] = contender
            except Exception as error:
                failures[name] = failure(error)
            if failures:
                gc.collect()  # A traceback's frames hold the failed call's tensors.
        starting("timing")
        try:
            timings = race({name: each.step for name, each in ready.items()}, device, effort) if ready else {}
        except Exception as error:
            timings, failures = {}, failures | dict.fromkeys(ready, failure(error))
    rows: dict[str, Record] = {}
    for name in switches:
        status, detail = failures.get(name, (Status.OK, ""))
        rows[name] = {"status": status.value, "detail": detail}
        if timing := timings.get(name):
            setting, default = ready[name].setting, timings.get(_DEFAULT)
            rows[name] |= {"backend": ready[name].backend, "ms": timing.ms}
            rows[name] |= {
                "speedup": default and default.ms / timing.ms,
                "density": (setting and setting.density) or 1.0,
            }
            rows[name] |= {"cuda_graph": timing.graph, "timed_calls": timing.calls}
    return rows


def _prepare(model: Any, inputs: dict[str, Any], switch: Switch) -> tuple[_Contender, Tensor]:
    """Compiles the kernels. It also returns the first self-attention's output, which no other error has blurred."""
    setting, attended = switch(model), []

    @torch.inference_mode()
    def step() -> Tensor:
        return model(**inputs, return_dict=False)[0]

    def keep(_: Any, __: Any, out: Any) -> None:
        attended.append(out if isinstance(out, Tensor) else out[0])

    with attention_layers(model, adapter_for(model))[0][-1].register_forward_hook(keep):
        out, backend = traced(step)
    if not out.isfinite().all():
        raise CheckFailedError("the output is not finite; in fp16, try --dtype bf16")
    return _Contender(step, setting, backend if setting else "diffusers"), attended[0]


def _check(attended: Tensor, reference: Tensor, allowed: float) -> None:
    error = float((attended.float() - reference).norm() / reference.float().norm())
    if not error <= allowed:
        raise CheckFailedError(
            f"its first attention differs from the default's by {error:.1%}; {allowed:.0%} is allowed"
        )

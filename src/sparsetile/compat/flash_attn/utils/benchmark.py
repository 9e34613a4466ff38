"""Timing with `torch.utils.benchmark`. Keyword arguments that these functions do not name go to `fn`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.benchmark import Measurement, Timer

Timing = tuple[Timer, Measurement]


class _Job(NamedTuple):
    """A function with its arguments, and how to time it."""

    fn: Callable[..., Any]
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    repeats: int = 10
    desc: str = ""
    verbose: bool = True
    amp: bool = False
    amp_dtype: torch.dtype = torch.float16

    def forward(self) -> Any:
        """The result, or a tuple's first item."""
        on_cpu = [x.is_cpu for x in (*self.inputs, *self.keywords.values()) if isinstance(x, Tensor)]
        device = "cpu" if all(on_cpu) and (on_cpu or not torch.cuda.is_available()) else "cuda"
        with torch.autocast(device, self.amp_dtype, enabled=self.amp):
            result = self.fn(*self.inputs, **self.keywords)
        return result[0] if isinstance(result, tuple) else result

    def backward(self, out: Tensor, grad: Tensor) -> None:
        for x in self.inputs:
            if isinstance(x, Tensor):
                x.grad = None  # Or the time would include adding to the last pass's gradient.
        out.backward(grad, retain_graph=True)

    def time(self, title: str, step: Callable[[], Any]) -> Timing:
        timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
        measurement = timer.timeit(self.repeats)
        if self.verbose:
            print(f"{self.desc} - {title}\n{measurement}")
        return timer, measurement


def _output_gradient(out: Tensor, grad: Tensor | None) -> Tensor:
    if grad is not None and grad.shape != out.shape:
        raise ValueError(f"grad must have the output's shape {tuple(out.shape)}, got {tuple(grad.shape)}")
    return torch.randn_like(out) if grad is None else grad


def _job(fn: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> _Job:
    settings = {name: keywords.pop(name) for name in _Job._field_defaults if name in keywords}
    return _Job(fn, inputs, keywords, **settings)


def benchmark_forward(fn: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Timing:
    """Time `fn(*inputs, **kwargs)`, and return the timer and its measurement.

    Every function here keeps these keywords for itself: `repeats=10`, `desc=""`, `verbose=True`, and for autocast
    `amp=False` and `amp_dtype=torch.float16`.
    """
    job = _job(fn, inputs, kwargs)
    return job.time("forward", job.forward)


def benchmark_backward(fn: Callable[..., Any], *inputs: Any, grad: Tensor | None = None, **kwargs: Any) -> Timing:
    """Run `fn` once, and time backward passes over its graph. `grad` is random by default."""
    job = _job(fn, inputs, kwargs)
    out = job.forward()
    gradient = _output_gradient(out, grad)
    return job.time("backward", lambda: job.backward(out, gradient))


def benchmark_combined(fn: Callable[..., Any], *inputs: Any, grad: Tensor | None = None, **kwargs: Any) -> Timing:
    """Time a forward and a backward pass together."""
    job = _job(fn, inputs, kwargs)
    gradient = _output_gradient(job.forward(), grad)
    return job.time("forward and backward", lambda: job.backward(job.forward(), gradient))


def benchmark_fwd_bwd(
    fn: Callable[..., Any], *inputs: Any, grad: Tensor | None = None, **kwargs: Any
) -> tuple[Timing, Timing]:
    """Time the forward pass, then the backward pass."""
    return benchmark_forward(fn, *inputs, **kwargs), benchmark_backward(fn, *inputs, grad=grad, **kwargs)


def benchmark_all(
    fn: Callable[..., Any], *inputs: Any, grad: Tensor | None = None, **kwargs: Any
) -> tuple[Timing, Timing, Timing]:
    """Time the forward pass, the backward pass, and both together."""
    return *benchmark_fwd_bwd(fn, *inputs, grad=grad, **kwargs), benchmark_combined(fn, *inputs, grad=grad, **kwargs)

"""Finds a `top_p` for each head and each range of timesteps, from the user's own inputs."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.integrations._allocation import SEARCH_TRIALS, Frontier, check_goal, least_density
from sparsetile.integrations.diffusers import parallel
from sparsetile.integrations.diffusers.api import SparseAttention, dense_attention, sparse_attention, transformers_of
from sparsetile.integrations.diffusers.installation import hooks_of
from sparsetile.integrations.diffusers.layout import Pattern
from sparsetile.integrations.diffusers.sensitivity import LEVELS, sensitivities
from sparsetile.integrations.diffusers.settings import DiffusionSettings, shape_of
from sparsetile.integrations.diffusers.steps import (
    Step,
    boundaries_of,
    calls_of,
    in_turn,
    offload,
    range_of,
    sample_run,
    step_of,
)
from sparsetile.integrations.diffusers.tiles import reach_of
from sparsetile.ops.attention.selection.call import check_method
from sparsetile.pruning.batches import evaluating
from sparsetile.runtime.progress import progress
from sparsetile.runtime.scalars import check_int


def calibrate(
    pipeline: Any,
    inputs: Iterable[str | Mapping[str, Any]],
    density: float | None = None,
    max_error: float | None = None,
    *,
    ranges: int = 4,
    method: str = "antidiagonal",
    window: Sequence[int | None] | None = None,
    block_size: int = 128,
    **options: Any,
) -> DiffusionSettings:
    """Give each head a `top_p` for each range of timesteps, for `sparse_attention(pipeline, settings=...)`.

    The model is not changed. With neither `density` nor `max_error`, the bound is the error of `sparse_attention`'s
    own default.

    Args:
        pipeline: A pipeline whose transformers `sparse_attention` takes, or one such transformer.
        inputs: At least two. Each is a prompt, or the keywords for one call of the pipeline or transformer. The last
            quarter, rounded up, is held out to measure the result.
        density: Make the error least while keeping this share of the blocks.
        max_error: Keep the fewest blocks at which the relative error of the transformer's output is within this.
        ranges: Into how many ranges each transformer's timesteps are cut, at most.
        method: With `window` and `block_size`, as for `sparse_attention`.
        options: Keywords for every call, such as `height`, `width` and `num_inference_steps`.
    """
    density, max_error = check_goal(density, max_error)
    if (ranges := check_int("ranges", ranges)) < 1:
        raise ValueError(f"ranges must be at least 1, got {ranges}")
    check_method("method", method)
    sparse = functools.partial(sparse_attention, pipeline, method, window=window, block_size=block_size)
    sparse().remove()  # It refuses a bad model or argument now.
    models = transformers_of(pipeline)
    for model in models:
        _check_repeatable(model)
    calls = calls_of(models[0] if isinstance(pipeline, nn.Module) else pipeline, inputs, options)
    sizes, reach = (None, None) if window is None else (tuple(window), reach_of(window))
    pattern = Pattern(reach, block_size, None, {"method": method, "block_size": block_size})

    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        stack.callback(offload, pipeline)
        for model in models:
            stack.enter_context(evaluating(model))
        fitted, held_out = _record(pipeline, models, calls, ranges)
        boundaries = tuple(boundaries_of(model, fitted, held_out, ranges) for model in models)
        passes = 2 if density else 1 + SEARCH_TRIALS + (max_error is None)
        starting = stack.enter_context(progress(len(fitted) + len(held_out) * passes))
        budget = _Budget(models, boundaries, in_turn(pipeline, models, fitted), pattern, starting)
        budget.frontier.check(density)
        judge = _Judge(functools.partial(in_turn, pipeline, models, held_out), sparse, starting)
        names = tuple(shape_of(model)[0] for model in models)
        described = functools.partial(DiffusionSettings, names, method, block_size, sizes, boundaries)

        @functools.cache
        def within(share: float) -> DiffusionSettings:
            settings = described(budget.top_p(share), share, 0)
            kept, error = judge.measure(settings=settings)
            return replace(settings, density=kept, error=error)

        if density:
            return within(density)
        bound = judge.measure()[1] if max_error is None else max_error
        return within(least_density(budget.frontier.lowest, lambda share: within(share).error <= bound))


def _check_repeatable(model: Any) -> None:
    """Calls and blocks are run again, out of their order."""
    name = type(model).__name__
    if not hasattr(model, "_hf_hook") and any(x.is_inference() for x in model.parameters()):  # Offloading makes copies.
        raise ValueError(
            f"{name} was loaded or moved under torch.inference_mode(), so its weights allow no backward pass; "
            "load it under torch.no_grad()"
        )
    for module in model.modules():
        if parallel.context_of(getattr(module, "processor", None)) is not None:
            raise ValueError(f"{name} runs under context parallelism; calibrate it in one process first")
        if "group_offloading" in hooks_of(module):
            raise ValueError(
                f"{name} has group offloading, which cannot bring a block back for a backward pass; calibrate it "
                "before that, or with enable_model_cpu_offload() or enable_sequential_cpu_offload()"
            )
        if any(hook._is_stateful for hook in hooks_of(module).values()):
            raise ValueError(f"{name} has a cache that carries results between steps; call disable_cache() first")


def _record(pipeline: Any, models: list[Any], calls: list[dict[str, Any]], ranges: int) -> list[list[Step]]:
    """The steps to fit and those to hold out, of the transformers that have both."""
    if isinstance(pipeline, nn.Module):
        runs = [[step_of(models[0], call)] for call in calls]
    else:
        runs = []
        with progress(len(calls)) as starting, dense_attention(pipeline):

            def show(step: Step) -> None:
                starting(f"generating input {len(runs) + 1}, at timestep {step.timestep:.0f}", counts=False)

            for index, call in enumerate(calls):
                starting(f"generating input {index + 1}")
                runs.append(sample_run(pipeline, models, call, ranges, index, show))
    count = len(runs) * 3 // 4
    parts = [[step for run in part for step in run] for part in (runs[:count], runs[count:])]
    if not (checked := {step.model for step in parts[0]} & {step.model for step in parts[1]}):
        raise ValueError(f"{type(pipeline).__name__} did not call one transformer for the first inputs and the last")
    return [[step for step in part if step.model in checked] for part in parts]


class _Budget:
    """Weighs each head in each range, and shares blocks among them. What no step reaches keeps every block."""

    def __init__(
        self,
        models: list[Any],
        boundaries: Sequence[Sequence[float]],
        steps: Iterable[Step],
        pattern: Pattern,
        starting: Callable[..., None],
    ) -> None:
        shapes = (shape_of(model)[1:] for model in models)
        self._shapes = [
            (modules, len(own) + 1, heads) for (modules, heads), own in zip(shapes, boundaries, strict=True)
        ]
        sums = [torch.zeros(2, *shape, len(LEVELS), dtype=torch.float64, device="cpu") for shape in self._shapes]
        generator = torch.Generator().manual_seed(0)
        for step in steps:
            starting(name := f"weighing the heads at timestep {step.timestep:.0f}")
            figures = sensitivities(step, pattern, generator, functools.partial(starting, name, counts=False))
            index = models.index(step.model)
            sums[index][:, :, range_of(boundaries[index], step)] += figures * len(step.covers)
        self.frontier = Frontier(*torch.cat([each.flatten(1, 3) for each in sums], 1))

    def top_p(self, density: float) -> Any:
        """The values with the least error at that density, as `DiffusionSettings` holds them."""
        levels, sizes = self.frontier.levels(density), [math.prod(shape) for shape in self._shapes]
        values = torch.tensor(LEVELS, dtype=torch.float64, device="cpu")[levels].split(sizes)
        return [each.view(shape).tolist() for each, shape in zip(values, self._shapes, strict=True)]


class _Judge:
    """Compares a setting's outputs with those that keep every block."""

    def __init__(
        self, steps: Callable[[], Iterator[Step]], sparse: Callable[..., SparseAttention], starting: Callable[..., None]
    ) -> None:
        self._steps, self._sparse, self._starting = steps, sparse, starting
        with sparse(top_p=1.0):
            self._exact = [out for _, out in self._outputs("every block")]

    def measure(self, **setting: Any) -> tuple[float, float]:
        """The density, and the root of the mean squared relative error. A step counts for the calls that it covers."""
        figures = []
        with self._sparse(**setting) as sparse:
            for (step, out), exact in zip(self._outputs("a setting"), self._exact, strict=True):
                counts, error = sparse._total(), float((out - exact).double().norm() / exact.double().norm())
                if not math.isfinite(error):
                    raise ValueError(f"the output for a held-out input at timestep {step.timestep:g} is not finite")
                figures.append([len(step.covers) * x for x in (counts["kept"], counts["visible"], error**2, 1)])
                sparse.reset()
        kept, visible, squares, calls = map(sum, zip(*figures, strict=True))
        return kept / visible, math.sqrt(squares / calls)

    def _outputs(self, name: str) -> Iterator[tuple[Step, Tensor]]:
        for step in self._steps():
            self._starting(f"running {name} on a held-out step")
            yield step, step.run().float().cpu()

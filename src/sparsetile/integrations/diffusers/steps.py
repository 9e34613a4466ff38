"""Samples the transformers' calls in a pipeline's run, and sorts them into ranges of timesteps."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from sparsetile.integrations.diffusers.adapter import Arguments
from sparsetile.integrations.diffusers.layout import by_name, parameter_names
from sparsetile.integrations.diffusers.models import adapter_for
from sparsetile.runtime import private

_SAMPLES = 2
"""How many calls of each run stand for a range."""


@dataclass
class _Parked:
    tensor: Tensor  # on the CPU
    device: torch.device


class Step(NamedTuple):
    """One call of a transformer."""

    model: Any
    timestep: float  # the scheduler's
    parked: Arguments
    covers: tuple[float, ...]  # the timesteps of the calls that it stands for

    def run(self, change: Callable[[Tensor], Tensor] = lambda latents: latents) -> Tensor:
        """Each run gets its own copy of the arguments, since Flux writes to its own."""
        given = private.tree_map_only(_Parked, lambda x: x.tensor.to(x.device, copy=True), self.parked)
        return self.model(**given | {"hidden_states": change(given["hidden_states"])})[0]


def step_of(model: Any, given: Arguments) -> Step:
    adapter = adapter_for(model)
    assert adapter is not None
    timestep = float(adapter.timestep(given))
    parked = private.tree_map_only(Tensor, lambda x: _Parked(x.detach().to("cpu", copy=True), x.device), given)
    return Step(model, timestep, parked, (timestep,))


def calls_of(subject: Any, inputs: Any, options: Arguments) -> list[Arguments]:
    """The keywords for each call of the pipeline or transformer. It refuses what that would not take."""
    if isinstance(inputs, str | Mapping | Tensor) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs must be a list of prompts or of dicts of keywords, got {type(inputs).__name__}")
    is_model, calls = isinstance(subject, nn.Module), []
    signature = inspect.signature(subject.forward if is_model else subject)
    for index, given in enumerate(inputs):
        if isinstance(given, str) and not is_model:
            given = {"prompt": given}
        if not isinstance(given, Mapping):
            wanted = (
                "a dict of the transformer's keywords; prompts need its pipeline" if is_model else "a prompt or a dict"
            )
            raise TypeError(f"input {index} is a {type(given).__name__}, but must be {wanted}")
        defaults = {"output_type": "latent", "generator": torch.Generator().manual_seed(index)}
        call = {name: value for name, value in defaults.items() if name in signature.parameters} | options | dict(given)
        try:
            signature.bind(**call)
        except TypeError as error:
            raise TypeError(f"{type(subject).__name__} cannot be called with input {index}: {error}") from None
        if is_model and not isinstance(call.get("timestep"), Tensor):
            raise TypeError(f"input {index} must have a tensor as its timestep")
        calls.append(call)
    if len(calls) < 2:
        raise ValueError(f"inputs must hold at least two, since one is held out; got {len(calls)}")
    return calls


def sample_run(
    pipeline: Any, models: Sequence[Any], call: Arguments, ranges: int, seed: int, on_step: Callable[[Step], None]
) -> list[Step]:
    """Runs the pipeline. The calls that it keeps are spread over each transformer's timesteps."""
    seen: list[Step] = []

    def record(model: Any, arguments: tuple[Any, ...], keywords: Arguments) -> None:
        seen.append(step_of(model, by_name(parameter_names(type(model).forward), arguments, keywords)))
        on_step(seen[-1])

    with ExitStack() as stack, mock.patch.object(pipeline, "_progress_bar_config", {"disable": True}, create=True):
        for model in models:
            stack.enter_context(model.register_forward_pre_hook(record, with_kwargs=True, prepend=True))
        pipeline(**call)
    chooser, kept = random.Random(seed), []
    for model in models:
        own = [step for step in seen if step.model is model]
        for part in _parts((step.timestep for step in own), ranges * _SAMPLES):
            alike = [step for step in own if step.timestep in part]
            kept.append(chooser.choice(alike)._replace(covers=tuple(step.timestep for step in alike)))
    return kept


def _parts(timesteps: Iterable[float], count: int) -> list[list[float]]:
    """The distinct timesteps, falling, in at most `count` runs of equal length."""
    falling = sorted(set(timesteps), reverse=True)
    runs = itertools.groupby(enumerate(falling), lambda pair: pair[0] * count // len(falling))
    return [[timestep for _, timestep in run] for _, run in runs]


def boundaries_of(model: Any, fitted: Sequence[Step], held_out: Sequence[Step], ranges: int) -> tuple[float, ...]:
    """A range that would have no step to fit or none to check joins a neighbour."""
    fitted, held_out = ([step for step in steps if step.model is model] for steps in (fitted, held_out))
    parts = _parts((timestep for step in (*fitted, *held_out) for timestep in step.covers), ranges)
    kept: list[float] = []
    for high, low in itertools.pairwise(parts):
        trial = [*kept, (high[-1] + low[0]) / 2]
        if all(len({range_of(trial, step) for step in steps}) > len(trial) for steps in (fitted, held_out)):
            kept = trial
    return tuple(kept)


def range_of(boundaries: Sequence[float], step: Step) -> int:
    return sum(step.timestep < boundary for boundary in boundaries)


def in_turn(subject: Any, models: Sequence[Any], steps: Sequence[Step]) -> Iterator[Step]:
    """One transformer after the other. A pipeline that offloads whole models gets each off the GPU afterwards."""
    for model in models:
        yield from (step for step in steps if step.model is model)
        if len(models) > 1:
            offload(subject)


def offload(subject: Any) -> None:
    if hasattr(subject, "maybe_free_model_hooks"):
        subject.maybe_free_model_hooks()

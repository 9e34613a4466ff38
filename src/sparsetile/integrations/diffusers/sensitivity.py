"""Estimates how far each head's `top_p` moves a denoiser's output, in one forward and one backward pass.

Let g be the gradient, at a head's output, of the denoiser's output times random signs. An error e in the head then adds
about (g . e)^2 to the output's squared error. Summing that over the queries weighs a head by all that follows it: its
projection, the gate of this timestep, and the later layers.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from sparsetile.integrations._observe import Observe
from sparsetile.integrations.diffusers.api import SparseAttention
from sparsetile.integrations.diffusers.attention import Layer
from sparsetile.integrations.diffusers.installation import Installation
from sparsetile.integrations.diffusers.layout import Layout, Pattern
from sparsetile.integrations.diffusers.models import adapter_for
from sparsetile.integrations.diffusers.steps import Step
from sparsetile.runtime import private

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.995, 1.0)
"""The values of `top_p` that a head can get."""


class _Probe(Layer):
    """Attends exactly, and tries every level when the gradient arrives."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.figures: dict[nn.Module, Tensor] = {}

    def attend_sparsely(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], packs: bool, layout: Layout
    ) -> Tensor:
        out = self.attend(module, q, k, v, options, packs, False)
        q, k, v = (x.to(out.dtype) for x in (q, k, v))  # A backward pass does not inherit autocast.
        return Observe.apply(out, q, k, v, functools.partial(self._measure, module, options, packs, layout))

    def _measure(
        self, module: Any, options: dict[str, Any], packs: bool, layout: Layout, gradient: Tensor, *saved: Tensor
    ) -> None:
        (exact, q, k, v), pattern, figures = saved, self.pattern, []
        assert pattern is not None and pattern.selection is not None
        for level in LEVELS:
            self.pattern = pattern._replace(selection=pattern.selection | {"top_p": level})
            mask = self.blocks(module, q, k, layout)
            out = exact if level == 1 else self.attend(module, q, k, v, options | {"block_mask": mask}, packs, False)
            moved = ((out.float() - exact) * gradient).sum(-1).cpu().double()
            figures.append(torch.stack((mask.to_dense().sum((0, 2, 3)).cpu().double(), moved.square().sum((0, 1)))))
        self.figures[module] = torch.stack(figures, 2)


def sensitivities(step: Step, pattern: Pattern, generator: torch.Generator, on_block: Callable[[], None]) -> Tensor:
    """`(2, modules, heads, levels)`: the blocks that are kept, and the share in the output's squared relative error."""
    model, adapter = step.model, adapter_for(step.model)
    assert adapter is not None
    layers, starts, squares = adapter.layers(model), [], []
    probes: Any = Installation(model, adapter, layers, [pattern] * len(layers), None, kind=_Probe)

    def start(latents: Tensor) -> Tensor:
        starts.append(latents.requires_grad_())
        return latents

    def back_propagate(_: Any, __: Any, out: Tensor) -> Tensor:
        """Inside the forward pass, so that a block that runs again still has the pass's scale of its LoRA."""
        signs = torch.empty(out.shape, dtype=out.dtype, device="cpu").bernoulli_(generator=generator) * 2 - 1
        torch.autograd.grad(out, starts, signs.to(out.device))
        squares.append(out.detach().cpu().double().square().sum())
        return out.detach()

    recomputing: Any = {"gradient_checkpointing": True, "_gradient_checkpointing_func": _Recomputing(on_block)}
    with (
        torch.enable_grad(),
        _frozen(model),
        SparseAttention([probes]),
        mock.patch.multiple(model, **recomputing),
        model.proj_out.register_forward_hook(back_propagate),
    ):
        step.run(start)
    found = {module: figures for layer in probes.layers for module, figures in layer.figures.items()}
    if missing := [layer.name for layer, own in zip(probes.layers, layers, strict=True) if set(own) - set(found)]:
        raise ValueError(f"no gradient reached {missing[0]}; calibrate the model without skipping layers")
    blocks, errors = torch.stack([found[module] for modules in layers for module in modules], 1)
    if not (errors := errors / squares[0]).isfinite().all():
        raise ValueError(
            f"at timestep {step.timestep:g} the output of {type(model).__name__} is zero, or it or its gradients are "
            "not finite; in fp16, calibrate the model in bf16"
        )
    return torch.stack((blocks, errors))


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """A block then saves nothing for its weights' gradients. It goes by name, since offloading replaces weights."""
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    try:
        for name in names:
            model.get_parameter(name).requires_grad_(False)
        yield
    finally:
        for name in names:
            model.get_parameter(name).requires_grad_(True)


class _Recomputing:
    """Runs a block so that it keeps only its inputs, and those that the block before did not get too on the CPU."""

    def __init__(self, on_block: Callable[[], None]) -> None:
        self._on_block = on_block
        self._previous: tuple[Any, ...] = ()

    def __call__(self, block: nn.Module, *arguments: Any) -> Any:
        shared, self._previous = set(map(id, arguments)) & set(map(id, self._previous)), arguments

        def run(*arguments: Any) -> Any:
            self._on_block()
            # A rotary table may come from a cache that was filled in inference mode.
            return block(*private.tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, arguments))

        def park(x: Tensor) -> tuple[Tensor, torch.device]:
            return x.detach() if id(x) in shared else x.detach().cpu(), x.device

        with saved_tensors_hooks(park, lambda parked: parked[0].to(parked[1])):
            # Stopping early would skip the hooks that offload a module or cast its weights back.
            return checkpoint(run, *arguments, use_reentrant=False, early_stop=False)

"""Estimates how far each head's `top_p` moves a language model's predictions, in one forward and one backward pass.

Tokens are drawn from the model's own predictions, and g is the gradient of their log-likelihood at a head's output. An
error e in that output then adds about (g . e)^2 / 2 to the KL divergence. Summing that over the queries weighs a head
by all that lies between it and the logits, whatever the architecture.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers  # Under `sparsetile run`, this file is read while `GradientCheckpointingLayer` is still undefined.
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from sparsetile.integrations._observe import Observe
from sparsetile.integrations.transformers.patterns import Packing, Selected, call_attention
from sparsetile.pruning.batches import Batch

LEVELS = (0.3, 0.6, 0.8, 0.9, 0.95, 0.975, 0.99, 0.996, 0.999, 1.0)
"""The values of `top_p` that a head can get."""

_MOST_LOGITS = 2**28


class Probe(Selected):
    """Attends exactly, and tries every level when the gradient arrives."""

    sums: Tensor | None = None
    """`(2, heads, levels)`: the blocks kept and the error, over all calls with a sparse sequence."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any]) -> Tensor:
        out = call_attention(q, k, v, packing, **options)
        return Observe.apply(out, q, k, v, functools.partial(self._measure, packing, options))

    def _measure(self, packing: Packing | None, options: dict[str, Any], gradient: Tensor, *saved: Tensor) -> None:
        exact, q, k, v = saved
        rows, figures = self._rows(q, k, packing), []
        if not rows.is_sparse.any():
            return
        for level in LEVELS:
            self.selection["top_p"] = level
            out, blocks = self._select_and_attend(q, k, v, packing, options, rows)
            moved = out.float().sub_(exact).mul_(gradient).sum(-1).flatten(0, -2)
            kept = (blocks * rows.is_sparse).sum(0)
            figures.append(torch.stack((kept.cpu().double(), moved.cpu().double().square().sum(0) / 2)))
        self.sums = torch.stack(figures, 2) + (0 if self.sums is None else self.sums)


def predictions(model: Any, batch: Batch) -> Tensor:
    """The logits `(tokens, vocabulary)` of the batch's real tokens, or of evenly spread ones if those are too many.

    It calls `forward` itself, so that no selection looks ahead.
    """
    given = batch.kwargs | dict(zip(["input_ids"], batch.args, strict=False))
    # Autograd cannot save a tensor that was made in inference mode, but it can save a copy.
    inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in given.items() if name != "labels"}
    (rows, tokens), config = inputs["input_ids"].shape, model.config.get_text_config(decoder=True)
    count = min(tokens, max(1, _MOST_LOGITS // (rows * config.vocab_size)))
    # accelerate would move a tensor to the first GPU, from where it cannot index the last layer's output.
    positions = [tokens - 1 - number * tokens // count for number in reversed(range(count))]
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        logits = model.forward(**inputs, logits_to_keep=positions).logits
    else:
        logits = model.forward(**inputs).logits[:, positions]
    return logits.flatten(0, 1) if batch.real is None else logits[batch.real[:, positions].to(logits.device)]


def back_propagate(model: Any, batch: Batch, generator: torch.Generator, on_layer: Callable[[], None]) -> None:
    """Sends the gradient through the model's probes. No parameter's gradient is touched."""
    starts: list[Tensor] = []

    def start(module: nn.Module, arguments: Any, embedded: Tensor) -> Tensor:
        starts.append(embedded.detach().requires_grad_())
        return starts[-1].clone()  # A model may scale it in place.

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(start), _recomputing(model, on_layer):
        logits = predictions(model, batch)
        gradient = torch.cat([_score(some, generator) for some in logits.detach().split(256)])
        torch.autograd.grad(logits, starts, gradient, allow_unused=True)


def _score(logits: Tensor, generator: torch.Generator) -> Tensor:
    """The gradient at the logits of the log-likelihood of a token drawn from each row."""
    shares = logits.float().softmax(1)
    if not shares.isfinite().all():
        raise ValueError("the model's logits are not finite on these batches")
    uniform = torch.rand(len(shares), 1, generator=generator, device=generator.device).to(shares.device)
    drawn = (shares.cumsum(1) < uniform).sum(1, keepdim=True).clamp(max=shares.shape[1] - 1)
    return shares.neg().scatter_add(1, drawn, torch.ones_like(uniform)).to(logits.dtype)


@contextmanager
def _recomputing(model: nn.Module, on_layer: Callable[[], None]) -> Iterator[None]:
    """Each layer keeps only its input, on the CPU. transformers' own checkpointing needs training mode."""

    def run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        def layer(*arguments: Any) -> Any:
            on_layer()
            return forward(*arguments, **keywords)

        # A layer that stopped early would leave its last weights on the GPU, if accelerate offloads them.
        with save_on_cpu(), set_checkpoint_early_stop(False):
            return checkpoint(layer, *arguments, use_reentrant=False)

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, transformers.GradientCheckpointingLayer):
                stack.enter_context(mock.patch.object(module, "forward", functools.partial(run, module.forward)))
        yield

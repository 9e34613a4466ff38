"""Finds a `top_p` for each head of a language model, from the user's own inputs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.integrations._allocation import SEARCH_TRIALS, Frontier, check_goal, least_density
from sparsetile.integrations._setting import device_of
from sparsetile.integrations.transformers.precision import set_precision
from sparsetile.integrations.transformers.sensitivity import LEVELS, Probe, back_propagate, predictions
from sparsetile.integrations.transformers.settings import PrefillSettings
from sparsetile.integrations.transformers.sparse import (
    LOCAL_TOKENS,
    SHARED_ATTENTION,
    SparsePrefill,
    causal_layers,
    chain_of,
    sparse_prefill,
)
from sparsetile.ops.attention.arguments import default_precision
from sparsetile.ops.attention.block_mask import block_pair
from sparsetile.ops.attention.selection.call import check_method
from sparsetile.pruning.batches import Batch, as_batches, evaluating
from sparsetile.pruning.perplexity import divergences
from sparsetile.runtime.progress import progress

_MORE_TRIALS = 2
"""With these, the search ends within about 1% of the fewest blocks, and not within 4%."""


def calibrate(
    model: nn.Module,
    batches: Iterable[Tensor | Mapping[str, Any]],
    density: float | None = None,
    max_error: float | None = None,
    *,
    method: str = "pooled",
    block_size: int | tuple[int, int] = 128,
    min_tokens: int = 1024,
) -> PrefillSettings:
    """Give each head the `top_p` that suits it, for `sparse_prefill(model, settings=...)`. The model is not changed.

    With neither `density` nor `max_error`, the bound is the error of `sparse_prefill`'s own default.

    Args:
        model: A causal language model, perhaps wrapped by peft or `torch.compile`.
        batches: At least two, as long as the prompts to come: token ids `(B, S)` or `(S,)`, or what a tokenizer
            returns. The last quarter, rounded up, is held out to measure the result.
        density: Make the error least while keeping this share of the visible blocks.
        max_error: Keep the fewest blocks whose mean KL divergence from exact attention's predictions is within this.
        method: With `block_size` and `min_tokens`, as for `sparse_prefill`. Once each head has its own `top_p`, the
            cheaper estimator chooses about as well as the other.
    """
    density, max_error = check_goal(density, max_error)
    check_method("method", method)
    *wrappers, inner = chain_of(model)
    sparse = functools.partial(sparse_prefill, inner, block_size=block_size, min_tokens=min_tokens)
    sparse().remove()  # It refuses a bad model or argument now.
    _check_model(inner, wrappers)
    passes = 1 if density else SEARCH_TRIALS + _MORE_TRIALS + (max_error is None)
    own_precision = default_precision(next(inner.get_input_embeddings().parameters()))  # The reference must be exact.

    with (
        torch.inference_mode(False),
        torch.compiler.set_stance("force_eager"),  # The model or its layers may have been compiled in place.
        evaluating(inner),
        set_precision(inner, own_precision),
    ):
        fitted, held_out = _split(as_batches(inner, batches), min_tokens)
        with progress(len(fitted) + len(held_out) * (1 + passes)) as starting:
            heads, blocks, errors = _probe(inner, fitted, method, block_pair(block_size), min_tokens, starting)
            frontier = Frontier(blocks, errors)
            frontier.check(density)
            config = inner.config.get_text_config(decoder=True)
            judge = _Judge(inner, held_out, sparse, starting)

            @functools.cache
            def within(share: float) -> PrefillSettings:
                choice = frontier.levels(share).split(list(heads.values()))
                shares = {i: tuple(LEVELS[n] for n in row.tolist()) for i, row in zip(heads, choice, strict=True)}
                top_p = tuple(map(shares.get, range(config.num_hidden_layers)))
                settings = PrefillSettings(config.model_type, method, block_pair(block_size), top_p, share, 0)
                kept, error = judge.measure(settings=settings)
                return replace(settings, density=kept, error=error)

            if density:
                return within(density)
            bound = judge.measure()[1] if max_error is None else max_error
            return within(least_density(frontier.lowest, lambda share: within(share).error <= bound, _MORE_TRIALS))


def _check_model(inner: Any, wrappers: list[nn.Module]) -> None:
    name = type(inner).__name__
    if inner.get_output_embeddings() is None or inner.config.is_encoder_decoder:
        raise ValueError(f"calibrate needs a causal language model with its head, and {name} is none")
    if any(weight.is_inference() for weight in inner.parameters()):
        raise ValueError("calibrate takes gradients, so the model must be loaded outside torch.inference_mode()")
    if min(causal_layers(inner)) < 0:
        raise ValueError(f"{name} {SHARED_ATTENTION}")
    if any("prompt_encoder" in dict(wrapper.named_children()) for wrapper in wrappers):
        raise ValueError("calibrate would leave out peft's learned prompt; pass model.get_base_model() to accept that")


def _split(batches: list[Batch], min_tokens: int) -> tuple[list[Batch], list[Batch]]:
    if len(batches) < 2:
        raise ValueError("batches must hold at least two, since one is held out; ids.split(n) cuts a long text")
    for index, batch in enumerate(batches):
        ids = batch.args[0] if len(batch.args) == 1 else batch.kwargs.get("input_ids")
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dim() != 2:
            raise TypeError(f"batch {index} must be token ids of shape (B, S) or (S,), or what a tokenizer returns")
        longest = ids.shape[1] if batch.real is None else int(batch.real.sum(1).max())
        if longest < min_tokens:
            raise ValueError(f"batch {index} has {longest} tokens, fewer than min_tokens={min_tokens}; leave it out")
    count = len(batches) * 3 // 4
    return batches[:count], batches[count:]


def _probe(
    model: Any,
    batches: list[Batch],
    method: str,
    block_size: tuple[int, int],
    min_tokens: int,
    starting: Callable[..., None],
) -> tuple[dict[int, int], Tensor, Tensor]:
    """The head count of each layer that can be sparse, and each such head's blocks and error at each level."""
    modules, selection = causal_layers(model), {"method": method, "block_size": block_size}
    probes = {i: Probe(block_size, min_tokens, LOCAL_TOKENS, device_of(m), selection) for i, m in modules.items()}
    generator = torch.Generator().manual_seed(0)
    with SparsePrefill([model], modules, dict(probes)) as prefill:
        for number, batch in enumerate(batches, 1):
            starting(step := f"weighing the heads on batch {number}")
            back_propagate(model, batch, generator, functools.partial(starting, step, counts=False))
    if not (sums := {index: probe.sums for index, probe in probes.items() if probe.sums is not None}):
        raise ValueError(f"no layer can be sparse on these batches, because {' or '.join(prefill.exact_reasons)}")
    if spoiled := [index for index, figures in sums.items() if not figures.isfinite().all()]:
        raise ValueError(f"the gradients of layers {spoiled} are not finite; calibrate the model in bf16 or fp32")
    blocks, errors = torch.cat(list(sums.values()), 1)
    return {index: figures.shape[1] for index, figures in sums.items()}, blocks, errors


class _Judge:
    """Compares a setting's predictions with those that keep every block."""

    def __init__(
        self, model: Any, batches: list[Batch], sparse: Callable[..., SparsePrefill], starting: Callable[..., None]
    ) -> None:
        self._model, self._batches, self._sparse, self._starting = model, batches, sparse, starting
        with sparse(top_p=1.0):
            self._exact = [logits.cpu() for logits in self._predict("exact attention")]

    def measure(self, **setting: Any) -> tuple[float, float]:
        """The density and the mean KL divergence."""
        total = 0.0
        with self._sparse(**setting) as prefill:
            for logits, exact in zip(self._predict("a setting"), self._exact, strict=True):
                for ours, theirs in zip(logits.split(256), exact.split(256), strict=True):
                    total += float(divergences(ours.float(), theirs.to(ours.device).float()).sum())
        if prefill.density is None:
            raise ValueError(f"the held-out batches stay exact, because {' or '.join(prefill.exact_reasons)}")
        return prefill.density, max(total, 0) / sum(map(len, self._exact))

    @torch.no_grad()
    def _predict(self, name: str) -> Iterator[Tensor]:
        for batch in self._batches:
            self._starting(f"running {name} on a held-out batch")
            yield predictions(self._model, batch)

"""What diffusers' context parallelism does to a layer.

diffusers exchanges the tokens itself. Attention then gets some of the heads, and every process's tokens in the order of
the ranks, so that the text lies in pieces between those of the picture.
"""

from typing import Any


def context_of(processor: Any) -> Any:
    """Its `ContextParallelConfig`, or None."""
    config = getattr(processor, "_parallel_config", None)
    return None if config is None else config.context_parallel_config


def check_context(name: str, context: Any) -> None:
    if context is not None and context.ring_degree > 1:
        raise ValueError(
            f"{name} runs under context parallelism with ring_degree={context.ring_degree}, but sparsetile needs all "
            "of a head's tokens in one process; use ulysses_degree alone"
        )


def shares(tokens: int, context: Any) -> list[int]:
    """How many of the tokens each process holds."""
    size = 1 if context is None else context.ulysses_degree
    return [(tokens + size - 1 - rank) // size for rank in range(size)]


def check_mask(name: str, picture: int, text: int, context: Any) -> None:
    """diffusers fills each process's part of a mask up to the longest, and takes only the last one's filling off."""
    lengths = [a + b for a, b in zip(shares(picture, context), shares(text, context), strict=True)]
    if any(length != lengths[0] for length in lengths[:-1]):
        raise ValueError(
            f"{name} has a mask and processes with {lengths} tokens, for which ulysses_anything misplaces the mask; "
            f"pad the text to a multiple of {len(lengths)} tokens, and choose such an image size"
        )


def own_heads(name: str, values: Any, heads: int, processor: Any) -> Any:
    """Those of `values`, one for each of the model's heads, that belong to this process's `heads`."""
    if len(values) == heads:
        return values
    context = context_of(processor)
    if context is None or getattr(processor._parallel_config, "tensor_parallel_config", None) is not None:
        raise ValueError(f"{name} runs {heads} of its {len(values)} heads in this process; give top_p as one number")
    start = context._ulysses_local_rank * -(-len(values) // context.ulysses_degree)
    return values[start : start + heads]

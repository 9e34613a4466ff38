"""Brings calibration inputs to one block of a model after another, through the blocks that are already pruned.

Running the whole model for each block always works, but its cost grows with the square of the depth. So where each
block's output is the next one's input, their arguments are recorded once and the blocks are then run by themselves.
Where that leaves many passes through the whole model, neighbouring blocks share one.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsetile.pruning.batches import Batch
from sparsetile.pruning.layers import is_linear, matrix

_MOST_PASSES = 20  # Through the whole model, for each batch, unless the next limit demands more.
_MOST_SHARED_VALUES = 2**28  # Of SparseGPT's matrices, for the blocks that share a pass.


class Stage(NamedTuple):
    blocks: list[nn.Module]
    run: Callable[[int], object]
    """Passes the batch of this index through the blocks."""
    finish: Callable[[], None] = lambda: None
    """To be called once the blocks are pruned, so that later blocks get its new outputs."""


class _Enough(BaseException):
    """Ends a pass whose remainder is of no interest. No `except Exception` in a model may catch it."""


def find_blocks(module: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    """The members of the outermost lists that repeat a kind of module, and each layer that is outside them."""
    if module in layers:
        return [module]
    holders = [child for child in module.children() if any(inner in layers for inner in child.modules())]
    repeats = len(holders) > len(set(map(type, holders)))
    if repeats and isinstance(module, (nn.ModuleList, nn.Sequential)):
        return list(module.children())
    return list(dict.fromkeys(block for child in holders for block in find_blocks(child, layers)))


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple) else [value]


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output


class _Call(NamedTuple):
    """A block's arguments, less the first, which is the hidden state."""

    keyword: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, "_Call"]:
        if args:
            return args[0], _Call(None, args[1:], dict(kwargs))
        rest, keyword = dict(kwargs), next(iter(kwargs), "")
        return rest.pop(keyword, None), _Call(keyword, (), rest)

    def others(self) -> list[Any]:
        return _leaves((self.args, tuple(self.kwargs.values())))

    def run(self, block: nn.Module, hidden: Tensor) -> Tensor:
        hidden = hidden.clone()  # A block may write to its input.
        if self.keyword is None:
            return _hidden(block(hidden, *self.args, **self.kwargs))
        return _hidden(block(**{self.keyword: hidden}, **self.kwargs))


def _watch(
    model: nn.Module, batch: Batch, blocks: list[nn.Module], before: Callable[..., None], after: Callable[..., None]
) -> None:
    with ExitStack() as hooks, suppress(_Enough):
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(block.register_forward_hook(after))
        model(*batch.args, **batch.kwargs)


def _chains(model: nn.Module, batch: Batch, blocks: list[nn.Module]) -> list[list[nn.Module]]:
    """The blocks in the order of their calls, in runs that pass on a hidden state and nothing else."""
    calls: list[tuple[nn.Module, bool, bool]] = []
    previous: Any = None
    given: list[Any] = []
    made: dict[int, Tensor] = {}

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal given
        hidden, call = _Call.split(args, kwargs)
        given = call.others()
        plain = all(value is None or isinstance(value, (Tensor, int, float, str)) for value in given)
        alone = plain and isinstance(hidden, Tensor) and not any(id(value) in made for value in given)
        follows = alone and previous is not None and torch.equal(previous.to(hidden.device), hidden)
        calls.append((block, alone, follows))

    def after(block: nn.Module, args: Any, output: Any) -> None:
        nonlocal previous
        previous = _hidden(output).clone() if isinstance(_hidden(output), Tensor) else None
        outputs = _leaves(tuple(output) if isinstance(output, list) else output)
        made.update(
            (id(out), out) for out in outputs if isinstance(out, Tensor) and not any(out is value for value in given)
        )

    _watch(model, batch, blocks, before, after)
    counts = Counter(block for block, _, _ in calls)
    chains: dict[nn.Module, list[nn.Module]] = {}
    open_ended = None
    for block, alone, follows in calls:
        once = counts[block] == 1
        if open_ended and once and follows:
            open_ended.append(block)
        else:
            chains[block] = [block]
            open_ended = chains[block] if once and alone else None
    return [*chains.values(), *([block] for block in blocks if block not in counts)]


def _record(model: nn.Module, batch: Batch, chain: list[nn.Module]) -> tuple[list[nn.Module], list[_Call], Any, Any]:
    """The blocks that were called, their arguments, and the hidden states that entered and left the chain."""
    called: list[nn.Module] = []
    calls: list[_Call] = []
    ends: list[Any] = [None, None]

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden, call = _Call.split(args, kwargs)
        if not calls:
            ends[0] = hidden.clone()
        called.append(block)
        calls.append(call)

    def after(block: nn.Module, args: Any, output: Any) -> None:
        if block is chain[-1]:
            ends[1] = _hidden(output)
            raise _Enough

    _watch(model, batch, chain, before, after)
    return called, calls, ends[0], ends[1]


class _Replay:
    """Holds each batch's hidden state at the entrance of one block of a chain."""

    def __init__(self, chain: list[nn.Module]) -> None:
        self.chain = chain
        self.calls: list[list[_Call]] = []
        self.hidden: list[Tensor] = []

    def record(self, model: nn.Module, batches: list[Batch], starting: Callable[[int], None]) -> bool:
        """Whether the chain can stand in for the model: all batches follow it, and it repeats the first's result."""
        expected = None
        for index, batch in enumerate(batches):
            starting(index)
            called, calls, entered, left = _record(model, batch, self.chain)
            if called != self.chain or not isinstance(left, Tensor):
                return False
            self.calls.append(calls)
            self.hidden.append(entered)
            expected = left.float() if expected is None else expected
        hidden = self.hidden[0]
        for block, call in zip(self.chain, self.calls[0], strict=True):
            hidden = call.run(block, hidden)
        assert expected is not None
        return hidden.shape == expected.shape and bool((hidden - expected).norm() <= 1e-2 * expected.norm())

    def run(self, position: int, index: int) -> Tensor:
        return self.calls[index][position].run(self.chain[position], self.hidden[index])

    def advance(self, position: int) -> None:
        if position + 1 < len(self.chain):
            for index in range(len(self.hidden)):
                self.hidden[index] = self.run(position, index)


def _sharing(blocks: list[nn.Module], most: int) -> Iterator[list[nn.Module]]:
    """The blocks in runs of at most `most`."""
    run: list[nn.Module] = []
    held = 0
    for block in blocks:
        values = sum(matrix(layer).shape[1] ** 2 for layer in block.modules() if is_linear(layer))
        if run and (len(run) == most or held + values > _MOST_SHARED_VALUES):
            yield run
            run, held = [], 0
        run.append(block)
        held += values
    if run:
        yield run


def walk(
    model: nn.Module, blocks: list[nn.Module], batches: list[Batch], recording: Callable[[int], None]
) -> Iterator[Stage]:
    """Yields the blocks in the order in which the model calls them. `recording` is told each batch's index."""

    def whole_model(index: int) -> None:
        model(*batches[index].args, **batches[index].kwargs)

    def whole_passes(waiting: list[nn.Module]) -> Iterator[Stage]:
        return (Stage(run, whole_model) for run in _sharing(waiting, max(shared, ceil(len(waiting) / _MOST_PASSES))))

    chains = _chains(model, batches[0], blocks)
    shared = ceil(len(blocks) / _MOST_PASSES) if len(chains) > _MOST_PASSES else 1
    for is_long, neighbours in groupby(chains, lambda chain: len(chain) > shared):
        if not is_long:
            yield from whole_passes([block for chain in neighbours for block in chain])
            continue
        for chain in neighbours:
            replay = _Replay(chain)
            if replay.record(model, batches, recording):
                for position, block in enumerate(chain):
                    yield Stage([block], partial(replay.run, position), partial(replay.advance, position))
            else:
                del replay
                yield from whole_passes(chain)

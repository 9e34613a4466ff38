"""Works out each forward pass's order of tokens and its window, on the device and without waiting for it."""

import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparsetile.integrations.diffusers import parallel, tiles
from sparsetile.integrations.diffusers.adapter import Adapter, Arguments, Tokens


class Layout(NamedTuple):
    """It travels to the layers behind the rotary embedding, so that checkpointing and offloading carry it too."""

    order: Tensor  # Where attention gets each token of the new order: the picture in tiles, and then the text
    inverse: Tensor
    always: Tensor  # bool (1, 1, blocks, blocks): the blocks that are kept whatever selection finds
    is_sparse: Tensor  # bool (): whether this step is
    step_range: Tensor  # int64 (1,): which of the pattern's ranges of timesteps it lies in
    picture: int  # how many of the tokens are not text


class Pattern(NamedTuple):
    """The checked arguments of `sparse_attention`."""

    reach: tiles.Reach | None
    block_size: int
    dense_above: float | None
    selection: dict[str, Any] | None
    boundaries: tuple[float, ...] = ()  # between the ranges of timesteps


def parameter_names(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


def by_name(names: tuple[str, ...], arguments: tuple[Any, ...], keywords: Arguments) -> Arguments:
    return {**dict(zip(names, arguments, strict=False)), **keywords}


def split_rotary(name: str, carrier: Any) -> tuple[Any, Layout]:
    """The model's own rotary embedding, which may be None, and the layout behind it."""
    count = len(Layout._fields)
    if not isinstance(carrier, (tuple, list)) or len(carrier) < count:
        raise ValueError(
            f"{name} did not get the order of its tokens, which sparse_attention adds to the rotary embedding; "
            "call the whole transformer, as transformer(...) and not transformer.forward(...)"
        )
    return tuple(carrier[:-count]) or None, Layout(*carrier[-count:])


class _Pending:
    given: Arguments | None = None  # of the transformer, until its `rope` has run


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pending = _Pending()  # torch.compile misses a write to the thread's own attributes.


_this_thread = _Thread()


class LayoutHooks:
    """A hook on the transformer sees its arguments whole, before context parallelism splits them."""

    def __init__(self, model: nn.Module, adapter: Adapter, pattern: Pattern, modules: dict[str, Any]) -> None:
        self.model, self.adapter, self.pattern, self.modules = model, adapter, pattern, modules
        self.rope = getattr(model, adapter.rope) if adapter.rope else None
        self.names = parameter_names(type(model).forward)
        self.rope_names = () if self.rope is None else parameter_names(type(self.rope).forward)

    def register(self) -> list[RemovableHandle]:
        hooks = [self.model.register_forward_pre_hook(self.before_model, with_kwargs=True)]
        if self.rope is not None:
            hooks.append(self.rope.register_forward_hook(self.after_rope, with_kwargs=True))
        return hooks

    def before_model(self, _: Any, arguments: tuple[Any, ...], keywords: Arguments) -> Any:
        given = by_name(self.names, arguments, keywords)
        if self.rope is not None:
            _this_thread.pending.given = given
            return None
        rotary = self.adapter.rotary
        return (), {**given, rotary: (*(given.get(rotary) or ()), *self._layout(given, given["hidden_states"].device))}

    def after_rope(self, _: Any, arguments: tuple[Any, ...], keywords: Arguments, rotary: Any) -> tuple[Any, ...]:
        pending = _this_thread.pending
        given, pending.given = {**(pending.given or {}), **by_name(self.rope_names, arguments, keywords)}, None
        return (*rotary, *self._layout(given, rotary[0].device))

    def _layout(self, given: Arguments, device: torch.device) -> Layout:
        context = self._context()
        try:
            tokens = self.adapter.tokens(self.model, given)
            is_sparse, step_range = self._is_sparse(given, device), self._step_range(given, device)
        except KeyError as error:
            raise ValueError(
                f"sparse_attention needs the argument {error} of {type(self.model).__name__}; "
                "pass it to transformer(...), not to transformer.forward(...)"
            ) from None
        order, always = self._tiles(tokens, device)
        picture, size = order.shape[0], self.pattern.block_size
        if tokens.text:
            order = self._with_text(order, tokens.text, context)
            whole, blocks = picture // size, (picture + tokens.text + size - 1) // size
            always = nn.functional.pad(always[:whole, :whole], (0, blocks - whole) * 2, value=True)
        return Layout(order, order.argsort(), always[None, None], is_sparse, step_range, picture)

    def _context(self) -> Any:
        for name, module in self.modules.items():
            if not hasattr(module.processor, "sparsetile_names"):
                raise ValueError(
                    f"the processor of {name} was replaced after sparse_attention; "
                    "use the module's set_processor(), or call remove() first"
                )
        return parallel.context_of(module.processor)

    def _is_sparse(self, given: Arguments, device: torch.device) -> Tensor:
        if self.pattern.dense_above is None:
            return torch.ones((), dtype=torch.bool, device=device)
        return (given["timestep"].max() <= self.pattern.dense_above / self.adapter.timestep_unit).to(device)

    def _step_range(self, given: Arguments, device: torch.device) -> Tensor:
        index = torch.zeros(1, dtype=torch.int64, device=device)
        if not self.pattern.boundaries:
            return index
        timestep = self.adapter.timestep(given).to(device)
        return index + torch.stack([timestep < boundary for boundary in self.pattern.boundaries]).sum()

    def _tiles(self, tokens: Tokens, device: torch.device) -> tuple[Tensor, Tensor]:
        """The order of the picture's tokens, and the blocks of its window."""
        picture, reach, size = tokens.picture, self.pattern.reach, self.pattern.block_size
        if isinstance(picture, Tensor):
            places = tiles.places_of(picture.to(device))
            order = tiles.order_by_places(places[:, 0], reach, size)
            if reach is not None:
                return order, tiles.near_blocks(places[..., order], reach, size)
        else:
            order = tiles.tile_order(picture, reach, size, device)
            if reach is not None:
                return order, tiles.window_blocks(order, picture, reach, size)
        blocks = (order.shape[0] + size - 1) // size
        return order, order.new_zeros(blocks, blocks, dtype=torch.bool)

    def _with_text(self, order: Tensor, text: int, context: Any) -> Tensor:
        """The picture's `order` and then the text, as places in the sequence that attention gets."""
        streams = [parallel.shares(count, context) for count in (order.shape[0], text)]
        if self.adapter.text_first:
            streams.reverse()
        sizes = [size for pair in zip(*streams, strict=True) for size in pair]
        pieces = torch.arange(order.shape[0] + text, device=order.device).split(sizes)
        first, second = torch.cat(pieces[0::2]), torch.cat(pieces[1::2])
        return torch.cat((second[order], first) if self.adapter.text_first else (first[order], second))

"""What the core needs to know about a family of transformers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from sparsetile.integrations.diffusers.tiles import Grid

Arguments = dict[str, Any]
"""Those of one call, by name."""


class Tokens(NamedTuple):
    """What self-attention runs over in one forward pass."""

    picture: Grid | Tensor
    """The video or image: a grid that is listed row by row, or each token's coordinates, `(3, batch or 1, tokens)`."""

    text: int = 0
    """How many text tokens join it, padding included."""


class Adapter(ABC):
    models: ClassVar[tuple[str, ...]]
    """The names of diffusers' transformer classes."""

    processors: ClassVar[tuple[str, ...]]
    """The names of diffusers' processor classes whose order of tokens is known."""

    rope: ClassVar[str | None] = "rope"
    """The module that makes the rotary embedding. With None, the transformer takes that as an argument."""

    rotary: ClassVar[str] = "image_rotary_emb"
    """The name of the argument in which it arrives."""

    rotary_position: ClassVar[int | None] = None
    """Where any processor gets it, after the module. With None, a sparse setting takes only `processors`."""

    text_first: ClassVar[bool] = True

    masks_only_text: ClassVar[bool] = False
    """Whether a mask over the keys is sure to keep every token of the picture."""

    timestep_unit: ClassVar[int] = 1
    """The scheduler's timestep over the transformer's."""

    @abstractmethod
    def layers(self, model: Any) -> list[list[nn.Module]]:
        """The self-attention modules of each layer."""

    @abstractmethod
    def tokens(self, model: Any, given: Arguments) -> Tokens:
        """From the arguments of the transformer and of its `rope`, without waiting for the device."""

    def timestep(self, given: Arguments) -> Tensor:
        """The call's highest, on the scheduler's scale. Tokens that are given as a condition have a lower one."""
        return given["timestep"].max().float() * self.timestep_unit

    def knows(self, processor: type) -> bool:
        return processor.__module__.startswith("diffusers.") and processor.__name__ in self.processors

    def place_of_rotary(self, layer: str, processor: type) -> int:
        """For a processor that it does not know."""
        if self.rotary_position is None:
            raise TypeError(
                f"{layer} has the processor {processor.__name__}, whose order of tokens is unknown; "
                f"sparse_attention needs {' or '.join(self.processors)}"
            )
        return self.rotary_position

    def fused(self, module: Any, given: Arguments) -> tuple[Any, Arguments]:
        """The module and the arguments with which one of `processors` gives the same result in fewer kernels."""
        return module, given

    def reordered(self, given: Arguments, order: Tensor) -> Arguments | None:
        """A processor's arguments with the tokens in `order`, if that is cheaper than reordering q, k and v."""
        return None

"""Copies of a model, for its contenders."""

import copy
from itertools import chain
from typing import Any


def twin(model: Any) -> Any:
    """A copy that shares the weights. Each contender keeps its own, so that no switch is timed."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})

"""When values held in tensors are checked."""

import os

from torch import Tensor


def checks_values(tensor: Tensor) -> bool:
    """True on the CPU. Reading a GPU's values means waiting for it, so there it takes SPARSETILE_CHECK=1."""
    return tensor.is_cpu or os.environ.get("SPARSETILE_CHECK", "0") not in ("", "0")

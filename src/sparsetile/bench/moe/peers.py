"""The peers are PyTorch's own operators, run eagerly or compiled."""

import torch

FAMILIES = ("compiled", "eager")


def default_families(device: torch.device) -> tuple[str, ...]:
    """Compiling for a CPU needs a C++ compiler, so there it has to be asked for."""
    return ("compiled",) if device.type == "cuda" else ("eager",)

"""The check that every entry of a saved layer passes first."""

import torch


def unreadable(entry: object) -> str | None:
    """Why its values cannot be read, worded to follow its name, or None."""
    if not isinstance(entry, torch.Tensor):
        return f"must be a tensor, got {type(entry).__name__}"
    if entry.layout != torch.strided or entry.is_nested or entry.is_quantized:
        return "must be a dense tensor, not a sparse, nested or quantized one"
    return "holds no values: it is on the meta device" if entry.is_meta else None

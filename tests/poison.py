"""Makes a read of uninitialised GPU memory, or an output that a kernel forgot to write, show as NaN."""

import torch

MIB = 2**20


def poison_free_memory(device):
    """Fill the blocks that PyTorch's allocator will hand out next with 0xFF, which is NaN in every float type."""
    if torch.device(device).type != "cuda":
        return
    spare = [torch.empty(size, dtype=torch.uint8, device=device) for size in (64 * MIB, MIB, MIB, MIB, MIB)]
    del spare
    stream, sizes = torch.cuda.current_stream(device).cuda_stream, []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] != stream or tuple(segment["segment_pool_id"]) != (0, 0):
            continue
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                size = block["size"]
                # A request above 1 MiB would not be served from the pool of small blocks.
                sizes += [MIB, size - MIB] if segment["segment_type"] == "small" and size > MIB else [size]
    held = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sorted(sizes, reverse=True)]
    del held

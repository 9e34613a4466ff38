"""Times a Wan video transformer with its own attention, with a 3-D window, and with selected blocks.

The weights are random, so nothing is downloaded, and the run says nothing about the quality of a video. On a GPU the
layers have the shape of Wan2.1-T2V-1.3B's, and the video has 81 frames of 480 x 832. On a CPU both are smaller.

    python examples/wan_sparse_attention.py
"""

import argparse
import statistics
import sys
import time
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

from sparsetile.integrations.diffusers import sparse_attention

BLOCK = 128
KEPT = 0.15  # Random weights spread attention evenly, so top_p would find nothing to drop.


def finish(out: Tensor) -> None:
    if not out.isfinite().all():  # Reading it waits for the GPU.
        sys.exit("The output is not finite.")


@torch.inference_mode()
def timed(model: WanTransformer3DModel, inputs: dict[str, Tensor], repeats: int) -> tuple[Tensor, float]:
    """The first self-attention's output, and the median seconds of a forward pass once the kernels are compiled."""
    attended, seconds = [], []
    with model.blocks[0].attn1.register_forward_hook(lambda _, __, out: attended.append(out.float())):
        finish(model(**inputs).sample)
    for _ in range(repeats):
        start = time.perf_counter()
        finish(model(**inputs).sample)
        seconds.append(time.perf_counter() - start)
    return attended[0], statistics.median(seconds)


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=81 if gpu else 33)
    parser.add_argument("--height", type=int, default=480 if gpu else 320)
    parser.add_argument("--width", type=int, default=832 if gpu else 512)
    parser.add_argument("--layers", type=int, default=4 if gpu else 1)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(vars(options).values()) < 1 or options.height % 16 or options.width % 16:
        parser.error("every number must be positive, and --height and --width must be multiples of 16")
    device, dtype, heads, ffn = ("cuda", torch.bfloat16, 12, 8960) if gpu else ("cpu", torch.float32, 1, 768)

    torch.manual_seed(0)
    config = {"num_attention_heads": heads, "ffn_dim": ffn, "num_layers": options.layers}
    model = WanTransformer3DModel(**config).requires_grad_(False).type(dtype).to(device).eval()
    model.rope.float()  # As from_pretrained leaves it
    latent = (options.frames - 1) // 4 + 1, options.height // 8, options.width // 8  # What Wan's autoencoder leaves
    inputs = {
        "hidden_states": torch.randn(1, 16, *latent, device=device, dtype=dtype),
        "timestep": torch.tensor([500], device=device),
        "encoder_hidden_states": torch.randn(1, 512, 4096, device=device, dtype=dtype),
    }
    tokens = latent[0] * latent[1] * latent[2] // 4
    top_k = max(round(KEPT * tokens / BLOCK), 1)
    settings: dict[str, dict[str, Any]] = {
        "every block": {"method": "window", "window": (None, None, None)},
        "window (4, 8, 8)": {"method": "window", "window": (4, 8, 8)},
        "window (2, 4, 4)": {"method": "window", "window": (2, 4, 4)},
        f"antidiagonal, top_k={top_k}": {"method": "antidiagonal", "top_k": top_k},
        f"pooled, top_k={top_k}": {"method": "pooled", "top_k": top_k},
    }

    print(f"{tokens:,} tokens, {options.layers} layers, {dtype}, {torch.cuda.get_device_name() if gpu else 'CPU'}")
    print(f"{'attention':<24}{'density':>8}{'ms':>9}{'speed-up':>10}")
    dense, dense_seconds = timed(model, inputs, options.repeats)
    print(f"{'diffusers':<24}{1:8.1%}{dense_seconds * 1000:9.1f}")
    for name, setting in settings.items():
        with sparse_attention(model, **setting, block_size=BLOCK) as sparse:
            out, seconds = timed(model, inputs, options.repeats)
        print(f"{name:<24}{sparse.density:8.1%}{seconds * 1000:9.1f}{dense_seconds / seconds:10.2f}")
        if sparse.density == 1 and (out - dense).norm() > (0.02 if gpu else 1e-4) * dense.norm():
            sys.exit("With every block kept, the output should be that of diffusers' own attention.")


if __name__ == "__main__":
    main()

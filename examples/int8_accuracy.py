"""Measures what 8-bit attention costs a language model: each layer's error, and the perplexity of a text.

A layer's error is the norm of the difference between its 8-bit and exact results, over the norm of the latter. Both
get the exact model's activations. The model runs in bf16 on a GPU. On a CPU it runs in fp32, and 8 bits are simulated.

    python examples/int8_accuracy.py book.txt
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from evaluation import load_model, positive, read_windows
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from sparsetile.integrations.transformers import register, set_precision, sparse_prefill

LEAST_TOKENS = 256


@contextmanager
def comparing(model: PreTrainedModel) -> Iterator[dict[int, Tensor]]:
    """Runs each attention call in 8 bits too. Yields, by layer, the squared norms of the difference and the result."""
    attend, squares = ALL_ATTENTION_FUNCTIONS["sparsetile"], defaultdict(lambda: torch.zeros(2, device=model.device))

    def both(layer: nn.Module, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
        exact, _ = attend(layer, *inputs, **options)
        with set_precision(model, "int8"):
            rounded, _ = attend(layer, *inputs, **options)
        squares[layer.layer_idx] += torch.stack([x.float().square().sum() for x in (rounded - exact, exact)])
        return exact, None

    ALL_ATTENTION_FUNCTIONS["sparsetile"] = both
    try:
        yield squares
    finally:
        del ALL_ATTENTION_FUNCTIONS["sparsetile"]


@torch.no_grad()
def perplexity(model: PreTrainedModel, windows: Tensor) -> float:
    """Given labels, sparse prefill selects its blocks without looking ahead."""
    return torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in windows[:, None]]).mean().exp().item()


def report(name: str, model: PreTrainedModel, windows: Tensor, exact: float) -> None:
    with set_precision(model, "int8") as setting:
        rounded = perplexity(model, windows)
    print(f"{name:<16}{exact:9.3f}{rounded:9.3f}{rounded / exact - 1:+9.2%}", flush=True)
    for reason, count in setting.exact_reasons.items():
        print(f"{count} calls stayed exact because {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=positive, default=8192, help="in a window")
    parser.add_argument("--windows", type=positive, default=2, help="spread evenly over the text")
    arguments = parser.parse_args()
    if arguments.tokens < LEAST_TOKENS:
        parser.error(f"--tokens must be at least {LEAST_TOKENS}")
    _, windows = read_windows(arguments.text, arguments.model, arguments.windows, arguments.tokens)
    register()
    model = load_model(arguments.model, attn_implementation="sparsetile")
    if model.device.type == "cpu":
        model.float()

    with comparing(model) as squares:
        dense = perplexity(model, windows)
    errors = {layer: (difference / size).sqrt().item() for layer, (difference, size) in squares.items()}
    mean, worst = sum(errors.values()) / len(errors), max(errors, key=errors.__getitem__)
    print("error by layer:", *(f"{error:.1%}" for error in errors.values()))
    print(f"mean {mean:.2%}, worst {errors[worst]:.2%} in layer {worst}\n")
    print(f"{'perplexity':<16}{'exact':>9}{'8 bits':>9}{'change':>9}", flush=True)
    report("dense", model, windows, dense)
    with sparse_prefill(model, min_tokens=LEAST_TOKENS):
        report("sparse prefill", model, windows, perplexity(model, windows))


if __name__ == "__main__":
    main()

"""Prunes a language model to 2:4, and wins quality back by distilling from the dense model under `keep_2_4`.

Calibration and training read the first nine tenths of the text, and perplexity is measured on the last tenth.

    python examples/distill_2_4.py book.txt --out smol-distilled
"""

import argparse
import copy
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from evaluation import load_model, perplexity, positive, read_tokens
from torch import Tensor
from transformers import PreTrainedModel

import sparsetile


def spread(windows: Tensor, count: int) -> Tensor:
    """At most `count` windows, evenly spaced."""
    count = min(count, len(windows))
    return windows[torch.arange(count) * len(windows) // count]


def distill(student: PreTrainedModel, teacher: PreTrainedModel, windows: Tensor, steps: int, rate: float) -> None:
    """Each step takes one window, and lowers the KL divergence from the teacher's predictions."""
    student.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), rate, betas=(0.8, 0.95), weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1 - step / steps))
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    with sparsetile.keep_2_4(student):
        for step in range(steps):
            ids = windows[order[step % len(order)]][None]
            with torch.no_grad():
                wanted = teacher(ids, use_cache=False).logits[0].log_softmax(-1)
            predicted = student(ids, use_cache=False).logits[0].log_softmax(-1)
            F.kl_div(predicted, wanted, reduction="batchmean", log_target=True).backward()
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=positive, default=256, help="in a window")
    parser.add_argument("--windows", type=positive, default=32, help="to calibrate on, and to measure on")
    parser.add_argument("--steps", type=positive, default=80, help="of training, each on one window")
    parser.add_argument("--rate", type=float, default=3e-4, help="the highest learning rate")
    parser.add_argument("--out", type=Path, help="a new folder for the compressed model")
    arguments = parser.parse_args()
    if arguments.out and arguments.out.exists():
        sys.exit(f"{arguments.out} already exists.")
    tokenizer, ids = read_tokens(arguments.text, arguments.model, 10, arguments.tokens)
    windows = ids.unfold(0, arguments.tokens, arguments.tokens)
    training, held_out = windows.tensor_split([len(windows) * 9 // 10])

    def report(name: str, model: PreTrainedModel) -> None:
        result = perplexity(model, spread(held_out, arguments.windows))
        print(f"{name:<10}{result:12.2f}{time.process_time() / 60:20.1f}", flush=True)

    print(f"{'model':<10}{'perplexity':>12}{'CPU minutes so far':>20}")
    teacher = load_model(arguments.model).float()  # Small updates would vanish in 16-bit weights.
    report("dense", teacher)
    student = copy.deepcopy(teacher)
    calibration = spread(training, arguments.windows)
    sparsetile.sparsify(student, "sparsegpt", calibration=calibration.split(1), compress=False, progress=False)
    report("pruned", student)
    distill(student, teacher, training, arguments.steps, arguments.rate)
    report("distilled", student)

    # The weights are 2:4 already, so this removes nothing, and only compresses them.
    sparsetile.sparsify(student.bfloat16(), "magnitude", progress=False)
    if arguments.out:
        sparsetile.save_sparse(student, arguments.out, tokenizer=tokenizer)


if __name__ == "__main__":
    main()

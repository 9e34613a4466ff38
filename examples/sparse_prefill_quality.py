"""Measures what sparse prefill costs a language model: perplexity and passkey retrieval, against density.

A passkey is a five-digit number, stated once inside a window of the text and asked for at its end.

    python examples/sparse_prefill_quality.py book.txt
"""

import argparse
import random
from pathlib import Path

import torch
from evaluation import load_model, perplexity, positive, read_windows
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sparsetile.integrations.transformers import register, sparse_prefill

ANSWER_TOKENS = 8


def hide_passkeys(tokenizer: PreTrainedTokenizerBase, windows: Tensor, count: int) -> list[tuple[Tensor, str]]:
    """Prompts and their passkeys, at evenly spread depths. The answer still fits in a window's length."""

    def encode(text: str) -> Tensor:
        return torch.tensor(tokenizer(text, add_special_tokens=False).input_ids, device=windows.device)

    trials, draw = [], random.Random(0)
    for trial in range(count):
        key = str(draw.randrange(10_000, 100_000))
        statement = encode(f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n")
        question = encode("\n\nWhat is the pass key? The pass key is")
        text = windows[trial % len(windows), len(statement) + len(question) + ANSWER_TOKENS :]
        depth = int(len(text) * (trial + 0.5) / count)
        trials.append((torch.cat((text[:depth], statement, text[depth:], question))[None], key))
    return trials


def retrieves(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Tensor, key: str) -> bool:
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=ANSWER_TOKENS, do_sample=False)
    return key in tokenizer.decode(ids[0, prompt.shape[1] :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=positive, default=8192, help="in a window; at least 256")
    parser.add_argument("--windows", type=positive, default=3)
    parser.add_argument("--passkeys", type=positive, default=4)
    parser.add_argument("--methods", nargs="+", choices=["antidiagonal", "pooled"], default=["antidiagonal", "pooled"])
    parser.add_argument("--top-p", nargs="+", type=float, default=[0.8, 0.9, 0.95])
    arguments = parser.parse_args()
    if arguments.tokens < 256 or not all(0 < share <= 1 for share in arguments.top_p):
        parser.error("--tokens must be at least 256, and each --top-p above 0 and at most 1")
    tokenizer, windows = read_windows(arguments.text, arguments.model, arguments.windows, arguments.tokens)
    trials = hide_passkeys(tokenizer, windows, arguments.passkeys)
    register()
    model = load_model(arguments.model, attn_implementation="sparsetile")

    def report(method: str, top_p: object, density: float | None, result: float) -> None:
        found = " ".join("yes" if retrieves(model, tokenizer, *trial) else "no" for trial in trials)
        print(f"{method:<13}{top_p:>6}{density:9.1%}{result:12.3f}{result / dense - 1:+9.2%}  {found}", flush=True)

    print(f"{'method':<13}{'top_p':>6}{'density':>9}{'perplexity':>12}{'change':>9}  passkeys found, earliest first")
    dense = perplexity(model, windows)
    report("dense", "", 1.0, dense)
    for top_p in arguments.top_p:
        for method in arguments.methods:
            with sparse_prefill(model, method, top_p=top_p, min_tokens=128) as prefill:
                result = perplexity(model, windows)
                report(method, top_p, prefill.density, result)


if __name__ == "__main__":
    main()

"""Measures what sparse prefill costs a language model: perplexity and passkey retrieval, against density.

Each prompt is a window of the text, with a five-digit passkey stated inside it and asked for at its end. One prefill
is given labels, so that no selection looks ahead, and gives the perplexity of the text's own tokens. A second one is
as in `generate`, and fills the cache from which the model must decode the passkey.

    python examples/sparse_prefill_quality.py book.txt
"""

import argparse
from pathlib import Path

import torch
from evaluation import load_model, losses, positive, read_windows
from torch import Tensor
from transformers import PreTrainedModel

from sparsetile.bench.model.prompts import Passkey, hide_passkeys  # internal: shared with `sparsetile bench model`
from sparsetile.bench.model.quality import new_cache
from sparsetile.integrations.transformers import register, sparse_prefill

LEAST_TOKENS = 256


@torch.no_grad()
def run(model: PreTrainedModel, trial: Passkey, look_ahead: bool) -> tuple[Tensor, bool]:
    """The losses of the text, and whether greedy decoding gives the answer."""
    cache = new_cache(model)
    logits = model(trial.prompt[None], **cache).logits[0]
    decoded = torch.cat((logits[-1:], model(trial.answer[None], **cache).logits[0, :-1])).argmax(1)
    if not look_ahead:
        del logits
        logits = model(trial.prompt[None], labels=trial.prompt[None], use_cache=False).logits[0]
    return losses(logits, trial.prompt)[trial.is_text[1:]], torch.equal(decoded, trial.answer)


def measure(model: PreTrainedModel, trials: list[Passkey], look_ahead: bool) -> tuple[float, str]:
    each, found = zip(*(run(model, trial, look_ahead) for trial in trials), strict=True)
    return torch.cat(each).mean().exp().item(), " ".join("yes" if hit else "no" for hit in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=positive, default=8192, help="in a prompt")
    parser.add_argument("--prompts", type=positive, default=4, help="their passkeys lie at evenly spread depths")
    parser.add_argument("--methods", nargs="+", choices=["antidiagonal", "pooled"], default=["antidiagonal", "pooled"])
    parser.add_argument("--top-p", nargs="+", type=float, default=[0.9, 0.95, 0.98])
    parser.add_argument("--look-ahead", action="store_true", help="score the second prefill: faster, but flattering")
    arguments = parser.parse_args()
    if arguments.tokens < LEAST_TOKENS or not all(0 < share <= 1 for share in arguments.top_p):
        parser.error(f"--tokens must be at least {LEAST_TOKENS}, and each --top-p above 0 and at most 1")
    tokenizer, windows = read_windows(arguments.text, arguments.model, arguments.prompts, arguments.tokens)
    trials = hide_passkeys(tokenizer, windows)
    register()
    model = load_model(arguments.model, attn_implementation="sparsetile")

    print(f"{'method':<13}{'top_p':>6}{'density':>9}{'perplexity':>12}{'change':>9}  passkeys found, earliest first")
    dense, found = measure(model, trials, look_ahead=True)  # Exact attention needs only one prefill.
    print(f"{'dense':<19}{1:9.1%}{dense:12.3f}{'':9}  {found}", flush=True)
    for top_p in arguments.top_p:
        for method in arguments.methods:
            with sparse_prefill(model, method, top_p=top_p, min_tokens=LEAST_TOKENS // 2) as prefill:
                result, found = measure(model, trials, arguments.look_ahead)
            print(
                f"{method:<13}{top_p:6}{prefill.density:9.1%}{result:12.3f}{result / dense - 1:+9.2%}  {found}",
                flush=True,
            )


if __name__ == "__main__":
    main()

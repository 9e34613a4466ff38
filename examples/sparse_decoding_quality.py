"""Measures what sparse decoding and an fp8 cache cost a language model: perplexity and passkey retrieval.

Each prompt is a window of the text with a five-digit passkey stated inside it. One exact prefill serves all settings.
The window's last tokens, the question and the answer then go through each setting, and every one of them chooses its
own blocks, as it would in a decoding step. They are given together, which is much faster than one at a time.

    python examples/sparse_decoding_quality.py book.txt
"""

import argparse
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from evaluation import hide_passkeys, load_model, losses, positive, read_windows
from torch import Tensor, nn
from transformers import AttentionInterface

import sparsetile

PROMPT: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each layer's keys and values


class Setting(NamedTuple):
    fp8_layers: Container[int] = ()
    rotated: bool = False
    selection: dict[str, Any] | None = None  # keywords of `select_decoding_blocks`


def prefill(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention as transformers' eager code computes it. On a CPU that takes half of SDPA's time."""
    q, parts = q[0].unflatten(0, (k.shape[1], -1)) * q.shape[3] ** -0.5, []
    for some in q.split(128, 2):
        rows, end = some.shape[2], 128 * len(parts) + some.shape[2]
        scores = (some.flatten(1, 2) @ k[0, :, :end].mT).unflatten(1, (-1, rows))
        scores[..., -rows:] += scores.new_full((rows, rows), -torch.inf).triu(1)
        parts.append((scores.flatten(1, 2).softmax(2) @ v[0, :, :end]).view(-1, rows, v.shape[3]))
    return torch.cat(parts, 1).transpose(0, 1)[None]


def decode(q: Tensor, k: Tensor, v: Tensor, setting: Setting, layer: int) -> Tensor:
    """Of `(1, tokens, heads, dim)`."""
    queries, keys = q.shape[1], k.shape[1]
    positions = torch.arange(keys, device=q.device)
    lengths = positions[-queries:] + 1
    if layer in setting.fp8_layers:
        if setting.rotated:
            rotation = sparsetile.key_rotation(q.shape[3]).to(q)
            q, k = q @ rotation, k @ rotation
        caches = [torch.empty_like(x, dtype=torch.float8_e4m3fn) for x in (k, v)]
        sparsetile.write_cache(*caches, k[0], v[0], positions)
        return sparsetile.attention_with_cache(q, *caches, lengths[-1:], causal=True)
    seen = positions < lengths[:, None]
    if setting.selection is not None:  # Each token stands for a sequence that ends with it. All share one cache row.
        options = {**setting.selection, "cache_rows": torch.zeros_like(lengths)}
        mask = sparsetile.select_decoding_blocks(q[0, :, None], k, sparsetile.summarize_keys(k), lengths, **options)
        kept = mask.to_dense().transpose(0, 2)[..., positions // mask.block_size[1]]
        seen = (seen & kept).repeat_interleave(q.shape[2] // k.shape[2], 1)
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), seen, enable_gqa=True).transpose(
        1, 2
    )


def attend(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: None, setting: Setting | None, **__: Any
) -> tuple[Tensor, None]:
    """The prefill has no setting."""
    if setting is None:
        PROMPT[layer] = k, v
        return prefill(q, k.contiguous(), v.contiguous()), None
    k, v = (torch.cat(parts, 2) for parts in zip(PROMPT[layer], (k, v), strict=True))
    return decode(*(x.transpose(1, 2) for x in (q, k, v)), setting, layer.layer_idx), None


def settings_for(arguments: argparse.Namespace, layers: set[int]) -> dict[str, Setting]:
    settings = {"exact": Setting(), "fp8": Setting(layers), "fp8,rotated": Setting(layers, rotated=True)}
    if skipped := arguments.skip_layers:
        settings[f"fp8,rotated,skip={','.join(map(str, skipped))}"] = Setting(layers - set(skipped), rotated=True)
    settings["sparse"] = Setting(selection={})
    return settings | {f"sparse,blocks={n}": Setting(selection={"top_k": n, "share": 0}) for n in arguments.top_k}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=positive, default=4096, help="in a prompt and its decoded tokens")
    parser.add_argument("--decoded", type=positive, default=80, help="tokens, with the question and the answer")
    parser.add_argument("--prompts", type=positive, default=32, help="their passkeys lie at evenly spread depths")
    parser.add_argument("--top-k", nargs="+", type=positive, default=[32, 16], help="blocks of 64, beside the defaults")
    parser.add_argument("--skip-layers", nargs="+", type=int, default=[], help="keep 16 bits in another fp8 row")
    arguments = parser.parse_args()
    if not 32 <= arguments.decoded < arguments.tokens:
        parser.error("--decoded must be at least 32, and less than --tokens")
    tokenizer, windows = read_windows(arguments.text, arguments.model, arguments.prompts, arguments.tokens)
    AttentionInterface.register("measured", attend)
    model = load_model(arguments.model, attn_implementation="measured")

    layers = set(range(model.config.num_hidden_layers))
    if not layers.issuperset(arguments.skip_layers):
        parser.error(f"--skip-layers must be from 0 to {len(layers) - 1} for this model")

    each, divergences, found = defaultdict(list), defaultdict(list), defaultdict(int)
    for prompt, is_text, answer in hide_passkeys(tokenizer, windows):
        ids, cut = torch.cat((prompt, answer)), len(prompt) + len(answer) - arguments.decoded
        model(ids[None, :cut], setting=None, use_cache=False, logits_to_keep=1)
        positions, scored = torch.arange(cut, len(ids), device=ids.device), F.pad(is_text[cut + 1 :], (0, len(answer)))
        for name, setting in settings_for(arguments, layers).items():
            logits = model(ids[None, cut:], position_ids=positions[None], setting=setting, use_cache=False).logits[0]
            predicted = logits[:-1][scored].float().log_softmax(1)
            if name == "exact":
                expected = predicted
            each[name].append(losses(logits, ids[cut:])[scored])
            divergences[name].append((expected.exp() * (expected - predicted)).sum(1))
            found[name] += torch.equal(logits[-len(answer) - 1 : -1].argmax(1), answer)

    exact = torch.cat(each["exact"])
    print(
        f"{len(exact)} tokens\n{'setting':<24}{'perplexity':>12}{'change':>9}{'standard error':>16}{'KL':>9}  passkeys"
    )
    for name, parts in each.items():
        more = torch.cat(parts) - exact
        figures = (
            f"{torch.cat(parts).mean().exp():12.3f}{more.mean().expm1():+9.2%}{more.std() / len(more) ** 0.5:16.2%}"
        )
        print(f"{name:<24}{figures}{torch.cat(divergences[name]).mean():9.4f}  {found[name]} of {len(windows)}")


if __name__ == "__main__":
    main()

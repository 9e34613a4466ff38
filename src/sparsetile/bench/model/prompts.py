"""Cuts the user's text into prompts to score, passkeys to find, and other windows to calibrate on."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.pruning.perplexity import token_windows, tokenise, without_passages

_SHARED_TOKENS = 64  # The shortest passage of a prompt that is kept out of calibration.


class Passkey(NamedTuple):
    prompt: Tensor
    is_text: Tensor  # False for the tokens that state the passkey and ask for it
    answer: Tensor


class Prompts(NamedTuple):
    windows: Tensor  # (prompts, length)
    passkeys: list[Passkey]  # one in each window, the earliest first
    calibration: Tensor  # (samples, length)


def _hide_passkey(tokenizer: Any, window: Tensor, depth: float, key: int, first: int) -> Passkey:
    asking = "\n\nWhat is the pass key? The pass key is"
    texts = f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n", asking, f"{asking} {key}"
    statement, question, answered = (
        window.new_tensor(tokenizer(text, add_special_tokens=False).input_ids) for text in texts
    )
    text = torch.cat((window[:first], window[first + len(statement) + len(answered) :]))
    place = max(first, int(len(text) * depth))
    prompt = torch.cat((text[:place], statement, text[place:], question))
    is_text = torch.ones_like(prompt, dtype=torch.bool)
    is_text[place : place + len(statement)] = is_text[-len(question) :] = False
    return Passkey(prompt, is_text, answered[len(question) :])  # Alone, the key might be given other tokens.


def hide_passkeys(tokenizer: Any, windows: Tensor, first: int = 0) -> list[Passkey]:
    """At evenly spread depths. A prompt and its answer are as long as the window, whose `first` tokens stay."""
    keys = random.Random(0).choices(range(10_000, 100_000), k=len(windows))
    return [_hide_passkey(tokenizer, windows[n], (n + 0.5) / len(keys), key, first) for n, key in enumerate(keys)]


def cut(text: str, tokenizer: Any, prompts: int, samples: int, length: int) -> Prompts:
    """Calibration sees no passage of the prompts, even where the text repeats itself."""
    tokens = tokenise(text, tokenizer, prompts + samples, length)
    if len(token_windows(tokens, tokenizer, prompts + samples, length)) < prompts + samples:
        raise ValueError(
            f"--text has {len(tokens):,} tokens, and {prompts} prompts and {samples} calibration samples of {length} "
            f"need {(prompts + samples) * length:,}; give more text, or lower --length, --prompts or --samples"
        )
    windows = token_windows(tokens, tokenizer, prompts, length)
    calibration = token_windows(without_passages(tokens, windows, _SHARED_TOKENS), tokenizer, samples, length)
    if len(calibration) < samples:
        raise ValueError(
            f"--text repeats itself: without the prompts' passages it fills {len(calibration)} of {samples} "
            "calibration samples; give more text, or other text"
        )
    return Prompts(windows, hide_passkeys(tokenizer, windows, first=1), calibration)

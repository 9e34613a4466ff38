"""Cuts the user's text into windows to score, with passkeys hidden in them, and other windows to calibrate on."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.pruning.perplexity import token_windows, tokenise, without_passages

BLOCK = 128
ENDINGS = 4
"""A window stands for this many prompts, which end a block apart. The block after each is scored."""

_WORDS = ("tiger", "doctor", "castle", "violin", "harbor", "banana", "pilot", "dragon")
"""Each begins one of a window's passkeys. Small models cannot tell keys apart by a name that stands further off."""

_SHARED_TOKENS = 64  # The shortest passage of a prompt that is kept out of calibration.


class Passkey(NamedTuple):
    question: Tensor
    answer: Tensor
    depth: float


class Window(NamedTuple):
    """Its parts are whole blocks, so that a prompt which is fed in parts keeps the blocks that it would keep whole."""

    start: Tensor  # It states the passkeys.
    blocks: Tensor  # (ENDINGS + 1, BLOCK): the text that follows
    passkeys: list[Passkey]


class Prompts(NamedTuple):
    timed: Tensor  # (length,)
    windows: list[Window]
    calibration: Tensor  # (samples, length)

    def largest_token(self) -> int:
        parts = [self.timed, self.calibration, *(part for window in self.windows for part in window[:2])]
        return max(int(part.max()) for part in parts)


def _hide_passkeys(tokenizer: Any, text: Tensor, offset: float, draws: random.Random) -> Window:
    """At evenly spread depths, `offset` of the way into each one's stretch. They displace the text after token 0."""

    def tokens(words: str) -> Tensor:
        return text.new_tensor(tokenizer(words, add_special_tokens=False).input_ids)

    statements, passkeys = [], []
    keys = draws.sample(range(10_000, 100_000), len(_WORDS))
    for number, (word, key) in enumerate(zip(draws.sample(_WORDS, len(_WORDS)), keys, strict=True)):
        statements.append(tokens(f"\n\nThe pass key is {word}-{key}. Remember it. {word}-{key} is the pass key.\n\n"))
        asking = f"\n\nWhat is the pass key that begins with {word}? The pass key is {word}-"
        question, answered = tokens(asking), tokens(f"{asking}{key}")  # Alone, the key might be given other tokens.
        asked = len(question) - (not torch.equal(question, answered[: len(question)]))  # The hyphen may join a digit.
        passkeys.append(Passkey(answered[:asked], answered[asked:], (number + offset) / len(_WORDS)))
    text = text[: len(text) // BLOCK * BLOCK]
    ending = (ENDINGS + 1) * BLOCK
    stated = 1 + sum(map(len, statements))
    if stated + ending > len(text):
        least = -(-(stated + ending) // BLOCK) * BLOCK
        raise ValueError(f"with this tokenizer the passkeys take {stated} tokens, so --length must be at least {least}")
    filler = text[stated:-ending]
    first, *rest = filler.tensor_split([int(len(filler) * passkey.depth) for passkey in passkeys])
    start = torch.cat([text[:1], first, *(part for pair in zip(statements, rest, strict=True) for part in pair)])
    return Window(start, text[-ending:].view(-1, BLOCK), passkeys)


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
    draws = random.Random(0)
    hidden = [_hide_passkeys(tokenizer, window, (n + 0.5) / prompts, draws) for n, window in enumerate(windows)]
    return Prompts(windows[0], hidden, calibration)

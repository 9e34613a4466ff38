"""Attention dropout's random state, and the definition of its mask that every back end follows.

Philox-4x32 with 7 rounds is used twice. First the seed, as the key, encrypts the counter (offset's low word, offset's
high word, 0, 0); the first two words of the result are the call's key. That key then encrypts

    (j // 16 * 4 + j % 8 // 2,  i // 16 * 8 + i % 8,  b,  h)

for query `i` and key `j`, both counted from their sequence's start. Of the result, word `i // 8 % 2 + 2 * (j // 8 % 2)`
holds the entry's 16 random bits: the low half for even `j`, the high half for odd. The entry is kept when they are at
least `threshold(p)`. So one evaluation serves the 8 entries that one thread holds of a 16 x 16 tensor-core tile.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsetile.runtime import private
from sparsetile.runtime.scalars import check_count, check_finite

ROUNDS = 7
_WORD = 0xFFFFFFFF


def threshold(p: float) -> int:
    """Entries whose 16 random bits are below this are dropped. The kept ones are multiplied by 1 / (1 - p)."""
    return min(round(p * 65536), 65535)


def _philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Words are held in int64, where a product wraps around to the right 64 bits."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(ROUNDS):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32 & _WORD) ^ c1 ^ k0, b & _WORD, (a >> 32 & _WORD) ^ c3 ^ k1, a & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return c0, c1, c2, c3


def kept_entries(seed_offset: Tensor, b: Tensor, h: Tensor, row_groups: Tensor, key_groups: Tensor, p: float) -> Tensor:
    """The mask of whole 16 x 16 tiles, as bool `(..., 16 R, 16 C)`.

    `row_groups (..., R)` and `key_groups (..., C)` hold `i // 16` and `j // 16`. `b` and `h` are shaped `(...)`.
    All are int64, and their leading dimensions broadcast.
    """
    low, high = seed_offset & _WORD, seed_offset >> 32 & _WORD
    zero = torch.zeros_like(low[0])
    key = _philox((low[1], high[1], zero, zero), (low[0], high[0]))[:2]
    lanes = torch.arange(8, device=seed_offset.device)
    # Dimensions: row group, row in 8, key group, pair of keys.
    rows = (row_groups[..., None] * 8 + lanes)[..., None, None]
    pairs = (key_groups[..., None] * 4 + lanes[:4])[..., None, None, :, :]
    words = _philox((pairs, rows, b[..., None, None, None, None], h[..., None, None, None, None]), key)
    least = threshold(p)
    halves = [torch.stack(((word & 0xFFFF) >= least, (word >> 16) >= least), -1) for word in words]
    upper, lower = (torch.stack((halves[half], halves[half + 2]), -3).flatten(-4) for half in (0, 1))
    return torch.stack((upper, lower), -3).flatten(-4, -2)


def check_probability(name: str, p: float) -> float:
    p = check_finite(name, p)
    if not 0 <= p < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {p}")
    return p


def check_seed_offset(seed_offset: Tensor) -> None:
    if not isinstance(seed_offset, Tensor):
        raise TypeError(f"seed_offset must be an int64 tensor of shape (2,), got {type(seed_offset).__name__}")
    if seed_offset.dtype != torch.int64:
        raise TypeError(f"seed_offset must be int64, got {seed_offset.dtype}")
    if seed_offset.shape != (2,):
        raise ValueError(f"seed_offset must have shape (2,), got {tuple(seed_offset.shape)}")


def dropout_state(device: torch.device | str | int, generator: torch.Generator | None = None) -> Tensor:
    """Draw an int64 `(seed, offset)` pair on `device`, advancing `generator` or the device's default one.

    The draw is an ordinary PyTorch random operation, so a CUDA graph's replay renews it, and checkpointing repeats it
    from the default generator.
    """
    device = torch.device(device)
    if generator is None:
        return torch.randint(2**62, (2,), device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if generator.device.type != device.type:
        raise ValueError(f"generator is on {generator.device}; use torch.Generator(device={str(device)!r})")
    if private.in_backward_pass() and not _repeats_its_draw(generator):
        raise RuntimeError(
            "checkpointing does not restore `generator`, so this pass would drop other entries than the forward pass "
            "did; draw seed_offset=dropout_state(device, generator) outside the checkpointed function, and pass it in"
        )
    return torch.randint(2**62, (2,), device=device, generator=generator)


def _repeats_its_draw(generator: torch.Generator) -> bool:
    """Checkpointing runs a forward pass again inside backward, and restores only the default generators for it.

    Any other generator has moved on since its forward draw, unless the checkpointed function has just seeded it.
    """
    if any(generator is default for default in (torch.default_generator, *torch.cuda.default_generators)):
        return True
    if generator.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # Its state cannot be read now.
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return generator.get_state().tolist() == seeded.get_state().tolist()


def dropout_mask(seed_offset: Tensor, shape: Sequence[int], p: float) -> Tensor:
    """The entries that attention keeps for this `seed_offset` and `p`, as bool `(B, H, Sq, Sk)` on its device."""
    check_seed_offset(seed_offset)
    p = check_probability("p", p)
    if len(shape) != 4:
        raise ValueError(f"shape must be four sizes (B, H, Sq, Sk), got {tuple(shape)}")
    batch, heads, queries, keys = (check_count("each size in shape", size) for size in shape)
    b, h, rows, columns = (
        torch.arange(n, device=seed_offset.device) for n in (batch, heads, (queries + 15) // 16, (keys + 15) // 16)
    )
    return kept_entries(seed_offset, b[:, None], h, rows, columns, p)[..., :queries, :keys].contiguous()


def call_state(
    p: float, device: torch.device, generator: torch.Generator | None, seed_offset: Tensor | None
) -> Tensor | None:
    """The `seed_offset` of one attention call, on its device. A copy, since the caller may reuse theirs."""
    if seed_offset is None:
        return dropout_state(device, generator) if p else None
    check_seed_offset(seed_offset)
    if not p:
        return None
    if seed_offset.is_cpu and device.type != "cpu":
        # A CPU scalar travels as a kernel argument: no wait, and a CUDA graph can record it.
        return torch.stack([torch.zeros((), dtype=torch.int64, device=device) + word for word in seed_offset])
    return seed_offset.to(device, copy=True, memory_format=torch.contiguous_format)

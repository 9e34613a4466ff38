"""Trains a small transformer with a block mask, beside its twin on PyTorch's masked attention.

Both start from the same weights and read the same bytes of Python's own documentation. The script prints both loss
curves, and fails if they part.

    python examples/train_with_block_mask.py
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsetile

HEAD_DIM = 64
REPORTS = 10
TOLERANCE = 0.03  # of the loss; rounding alone moves two runs apart a little

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # each is (batch, tokens, heads, HEAD_DIM)


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, turns: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.project(attend(rotate(q, turns), rotate(k, turns), v).flatten(2))
        return x + self.mlp(x)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """The rotary position embedding."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


class Transformer(nn.Module):
    """Predicts the next byte. Only attention tells it of the bytes before the last."""

    turns: Tensor

    def __init__(self, tokens: int, heads: int, layers: int) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.embed = nn.Embedding(256, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        angles = torch.arange(tokens)[:, None, None] * 1000 ** -torch.linspace(0, 1, HEAD_DIM // 2)
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, text: Tensor, attend: Attend) -> Tensor:
        x = self.embed(text)
        for layer in self.layers:
            x = layer(x, self.turns, attend)
        return self.predict(x)


def train(model: Transformer, attend: Attend, batches: Tensor) -> list[float]:
    """The mean loss over each tenth of the steps."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    losses = []
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = F.cross_entropy(model(batch[:, :-1], attend).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return [part.mean().item() for part in torch.stack(losses).tensor_split(REPORTS)]


def masked_sdpa(mask: sparsetile.BlockMask) -> Attend:
    """The same attention in plain PyTorch, which needs the mask for every pair of tokens."""
    block_q, block_k = mask.block_size
    pairs = mask.to_dense().repeat_interleave(block_q, -2).repeat_interleave(block_k, -1).tril()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), pairs).transpose(1, 2)

    return attend


def draw_batches(steps: int, batch: int, tokens: int) -> Tensor:
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    windows = text.unfold(0, tokens + 1, 1)
    return windows[torch.randint(len(windows), (steps, batch))]


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300 if gpu else 100)
    steps = parser.parse_args().steps
    if steps < REPORTS:
        parser.error(f"--steps must be at least {REPORTS}")
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    batch, tokens, block, heads, layers = (8, 1024, 128, 4, 2) if gpu else (2, 256, 64, 1, 2)

    torch.manual_seed(0)
    batches = draw_batches(steps, batch, tokens).to(device)
    model = Transformer(tokens, heads, layers).to(device)
    mask = sparsetile.BlockMask.streaming(
        tokens, tokens, sink_blocks=1, local_blocks=2, block_size=block, device=device
    )
    print(mask)
    sample = torch.zeros(batch, tokens, heads, HEAD_DIM, dtype=dtype, device=device)
    with sparsetile.trace() as calls:
        sparsetile.attention(sample, sample, sample, block_mask=mask, causal=True)
    print(f"back end: {calls[0].backend}")

    def block_sparse(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sparsetile.attention(q, k, v, block_mask=mask, causal=True)

    ours, theirs = (train(copy.deepcopy(model), attend, batches) for attend in (block_sparse, masked_sdpa(mask)))
    print(f"{'steps':>5}  {'sparsetile':>10}  {'masked SDPA':>11}")
    for report, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{report / REPORTS:5.0%}  {our:10.4f}  {their:11.4f}")
    if not all(abs(our - their) <= TOLERANCE * their for our, their in zip(ours, theirs, strict=True)):
        sys.exit(f"The losses part by more than {TOLERANCE:.0%}.")
    print(f"The losses agree within {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()

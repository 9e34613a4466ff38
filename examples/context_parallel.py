"""Runs block-sparse attention, forward and backward, on a sequence that is split among processes.

Some heads are dense and the others streaming, so an even deal would leave processes idle. The script prints the deal,
and fails unless every process's results match those of a single one. It uses GPUs if each process can have its own.

    torchrun --nproc-per-node 2 examples/context_parallel.py
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor

import sparsetile
from sparsetile.integrations.distributed import context_parallel_attention, plan_context

TOKENS, HEADS, KEY_HEADS, DENSE_HEADS = 2000, 16, 4, 4


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Start this with torchrun, as in: torchrun --nproc-per-node 2 {sys.argv[0]}")
    gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    if gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def own(x: Tensor) -> Tensor:
        return x.tensor_split(ranks, 1)[rank]

    torch.manual_seed(0)  # Every process builds the whole problem, only so that it can check its part.
    q, k, v, grad = (torch.randn(1, TOKENS, n, 64).to(device, dtype) for n in (HEADS, KEY_HEADS, KEY_HEADS, HEADS))
    streaming = sparsetile.BlockMask.streaming(TOKENS, TOKENS, sink_blocks=1, local_blocks=2, device=device)
    dense = torch.arange(HEADS, device=device)[:, None, None] < DENSE_HEADS
    mask = sparsetile.BlockMask.from_dense(streaming.to_dense() | dense)

    parts = [own(x).clone().requires_grad_() for x in (q, k, v)]
    plan = plan_context(parts[0], parts[1], block_mask=mask, causal=True)
    out = context_parallel_attention(*parts, plan=plan, block_mask=mask, causal=True)
    results = out, *torch.autograd.grad(out, parts, own(grad))

    wholes = [x.requires_grad_() for x in (q, k, v)]
    out = sparsetile.attention(*wholes, block_mask=mask, causal=True)
    expected = [own(x) for x in (out, *torch.autograd.grad(out, wholes, grad))]
    error = torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, expected, strict=True)]).detach().float()
    error = error.nan_to_num(1).max()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    dist.destroy_process_group()

    if rank == 0:
        for other, (tokens, load, heads) in enumerate(zip(plan.tokens_q, plan.loads, plan.heads, strict=True)):
            print(f"rank {other}: {tokens} tokens, {load:.0%} of the work, heads {list(heads)}")
        print(f"Largest relative difference from one process, in the output and the gradients: {error:.1e}")
    if error > (0.02 if gpu else 1e-5):
        sys.exit("The results differ from those of one process.")


if __name__ == "__main__":
    main()

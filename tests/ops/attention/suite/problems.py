"""Inputs for the suite that every back end passes, and the choice of where each test runs."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from unittest import mock

import pytest
import torch

from sparsetile import BlockMask
from sparsetile.runtime import kernel
from tests.ops.attention.masks import Masks

_GPU = pytest.mark.gpu
_PORTABLE_DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # The interpreter lacks bf16.
_TARGETS = {
    "torch": pytest.param("torch", (32, torch.float32), id="torch"),
    "torch-cuda": pytest.param("torch", (32, torch.bfloat16), id="torch-cuda", marks=_GPU),
    "portable": pytest.param("portable", (64, _PORTABLE_DTYPE), id="portable"),
    "portable-cuda": pytest.param("portable", (64, torch.bfloat16), id="portable-cuda", marks=_GPU),
    "hopper-64": pytest.param("hopper", (64, torch.float16), id="hopper-64", marks=_GPU),
    "hopper-128": pytest.param("hopper", (128, torch.bfloat16), id="hopper-128", marks=_GPU),
}
HOPPER = ("hopper-64", "hopper-128")
EVERY_BACKEND = ("torch", "portable", *HOPPER)
KERNELS = ("portable-cuda", *HOPPER)


def on(*targets):
    """Run a test on these targets, by default on every back end. Its `make` fixture builds inputs that suit each."""
    chosen = [_TARGETS[name] for name in targets or EVERY_BACKEND]
    return pytest.mark.parametrize(("backend", "make"), chosen, indirect=True)


@dataclass
class Maker:
    """Values are drawn on the CPU, so a failure on a GPU can be studied without one."""

    backend: str
    device: torch.device
    dim: int
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def interpreted(self):
        return self.backend == "portable" and self.device.type == "cpu"

    @property
    def batch(self):
        return 1 if self.interpreted else 2

    @property
    def heads(self):
        return 2 if self.interpreted else 4

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def flags(self, *shape, share=0.5):
        return (torch.rand(shape, generator=self.generator) < share).to(self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def qkv(self, queries, keys=None, *, batch=None, heads=None, key_heads=None, dim=None, dim_v=None):
        """Unless told otherwise, two query heads share each key head."""
        keys, batch = queries if keys is None else keys, self.batch if batch is None else batch
        heads, dim = heads or self.heads, dim or self.dim
        key_heads = key_heads or max(heads // 2, 1)
        shapes = ((queries, heads, dim), (keys, key_heads, dim), (keys, key_heads, dim_v or dim))
        return tuple(self.randn(batch, *shape) for shape in shapes)

    def packed(self, queries, keys=None, *, spare=0, **sizes):
        """The seven positional arguments of `attention_varlen`. `spare` tokens follow the last sequence."""
        keys = keys or queries
        tensors = (x[0] for x in self.qkv(sum(queries) + spare, sum(keys) + spare, batch=1, **sizes))
        bounds = (self.ints([0, *accumulate(lengths)]) for lengths in (queries, keys))
        return (*tensors, *bounds, max(queries), max(keys))

    def mask(self, queries, keys=None, *, block=128, planes=None, share=0.6):
        """A random mask, by default a different one for each sequence and head."""
        block_q, block_k = (block, block) if isinstance(block, int) else block
        planes = (self.batch, self.heads) if planes is None else planes
        shape = (*planes, -(-queries // block_q), -(-(keys or queries) // block_k))
        return BlockMask.from_dense(self.flags(*shape, share=share), block_size=block)

    def masks(self, queries, keys=None, *, block=128, planes=None):
        """Builds masks that know their formula, by default different ones for each sequence and head."""
        planes = (self.batch, self.heads) if planes is None else planes
        return Masks(queries, queries if keys is None else keys, block, planes, self.device, self.generator)

    def mask_of(self, rows, block=128):
        return BlockMask.from_dense(self.ints(rows).bool(), block_size=block)

    def score_options(self, heads=None):
        """Every option that changes the scores and that all back ends have. Sharing one set saves compilations."""
        heads = heads or self.heads
        return {
            "softcap": 3.0,
            "alibi_slopes": self.randn(heads, dtype=torch.float32).abs() / 32,
            "sink_logits": self.randn(heads, dtype=torch.promote_types(self.dtype, torch.float32)) + 1,
            "dropout": 0.17,
            "seed_offset": torch.tensor([2**40 + 7, 2**33 + 5], device=self.device),
        }


def assert_same(actual, expected, names=None):
    """Results, named as by `evaluate`, are equal bit for bit."""
    for name in names or expected:
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0, msg=lambda m, n=name: f"{n}: {m}")


def assert_alike(actual, expected):
    """Two runs agree but for the order of their sums."""
    step = 2 * max(torch.finfo(expected.dtype).eps, 1e-5)
    size = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=step * size)


def assert_spoiled(results, clean, queries, keys):
    """Packed results are NaN at these tokens, and as they were at all others."""
    for name, tokens in (("out", queries), ("lse", queries), ("dq", queries), ("dk", keys), ("dv", keys)):
        actual, expected = (x[name].mT if name == "lse" else x[name] for x in (results, clean))
        spoiled = torch.zeros(len(actual), dtype=torch.bool, device=actual.device)
        spoiled[tokens] = True
        assert actual[spoiled].isnan().all(), name
        if not spoiled.all():
            assert_alike(actual[~spoiled], expected[~spoiled])


def capture(step):
    """A CUDA graph of `step`, and what the step returns: the tensors that each replay fills."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@contextmanager
def compiling_nothing():
    import triton

    with (
        mock.patch.object(kernel, "machine_code", wraps=kernel.machine_code) as cuda,
        mock.patch.object(triton, "compile", wraps=triton.compile) as portable,
    ):
        yield
    assert not cuda.call_args_list and not portable.call_args_list

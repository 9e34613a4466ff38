import re

import pytest
import torch

from sparsetile.ops.attention.call import SINKS_ONLY
from sparsetile.ops.attention.head_patterns.call import Patterns
from sparsetile.ops.attention.head_patterns.cuda import PROGRAM, build_in_kernel
from sparsetile.ops.attention.head_patterns.operators import head_patterns
from sparsetile.ops.attention.head_patterns.torch_backend import build_in_torch
from sparsetile.runtime import compiler
from sparsetile.runtime.parameters import layout_of

needs_nvrtc = pytest.mark.skipif(bool(compiler.unavailable()), reason="needs NVRTC")


def drawn(device, heads=7, rows=5, cols=6, causal=True, in_tokens=False):
    """Three sequences, with plane numbers and sizes that are partly out of range."""
    starts = [torch.randint(128 * n + 1, (4,), device=device).cumsum(0).int() for n in (rows, cols)]
    types = torch.randint(-2, 5, (heads,), device=device, dtype=torch.int32)
    types[::2] = 1
    types[1], types[3] = -1, 0
    streaming = torch.randint(-1, 4, (2 * heads,), device=device, dtype=torch.int32)
    base = torch.rand(3, heads // 2, rows, cols, device=device) < 0.5
    return Patterns(types, streaming, base, *starts, rows, cols, causal, in_tokens)


def picture(plane):
    return ["".join(".#"[kept] for kept in row) for row in plane.tolist()]


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "expected"),
    [
        (384, 640, True, ["###..", "#.##.", "#..##"]),
        (384, 385, True, ["##...", "###..", "#.##."]),
        (384, 250, True, ["#....", "#....", "##..."]),
        (384, 500, False, ["#.##.", "#.##.", "#.##."]),
    ],
)
def test_streaming_blocks(queries, keys, causal, expected):
    starts = torch.tensor([0, queries]), torch.tensor([0, keys])
    (keep,) = build_in_torch(Patterns(torch.tensor([-1]), torch.tensor([1, 2]), None, *starts, 3, 5, causal, False))
    assert picture(keep[0, 0]) == expected


def test_planes_are_counted_and_clamped_and_windows_count_tokens():
    base, starts = torch.eye(3, dtype=torch.bool).view(1, 3, 1, 3), torch.tensor([0, 100])
    types, streaming = torch.tensor([1, -1, 3, 1, 9, 0, -5]), torch.tensor([9, 9, 4, 10, *[9] * 8, 2, 0])
    keep, lefts, sinks = build_in_torch(Patterns(types, streaming, base, starts, starts, 1, 3, True, True))
    assert picture(keep[0, :, 0]) == ["#..", "###", "..#", ".#.", "..#", "###", "###"]
    assert lefts.tolist() == [-1, 9, -1, -1, -1, -1, SINKS_ONLY]
    assert sinks.tolist() == [0, 4, 0, 0, 0, 0, 2]


def test_operator_passes_opcheck(device):
    p = drawn(device, in_tokens=True)
    p = p._replace(types=p.types.clamp(max=0), streaming=p.streaming.abs())
    operator = torch.ops.sparsetile.head_patterns.default
    assert set(torch.library.opcheck(operator, tuple(p)).values()) == {"SUCCESS"}
    assert all(map(torch.equal, head_patterns(p), operator(*p)))


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_kernel_compiles_without_local_memory(architecture):
    _, log = compiler.compile_program(PROGRAM, architecture)
    assert re.search(r"\b0 bytes stack frame", log), log
    assert layout_of(PROGRAM.path).names[-1] == "shares"


VARIANTS = {
    "as drawn": lambda p: p,
    "no base": lambda p: p._replace(base=None),
    "no streaming": lambda p: p._replace(streaming=None),
    "one base for the batch": lambda p: p._replace(base=p.base[:1]),
    "expanded base": lambda p: p._replace(base=p.base[:1, :1].expand_as(p.base)),
    "transposed integer base": lambda p: p._replace(base=(p.base.int() * 256).mT.contiguous().mT),
    "misaligned base": lambda p: p._replace(base=p.base.flatten().repeat(2)[1 : p.base.numel() + 1].view_as(p.base)),
    "int64": lambda p: p._replace(types=p.types.long() * 2**33, cu_seqlens_k=p.cu_seqlens_k.long()),
    "huge sizes": lambda p: p._replace(streaming=torch.where(p.streaming > 1, 2**31 - 1, p.streaming).int()),
    "falling starts": lambda p: p._replace(cu_seqlens_q=p.cu_seqlens_q.flip(0)),
}


@pytest.mark.gpu
@needs_nvrtc
@pytest.mark.parametrize(("heads", "rows", "cols"), [(7, 5, 6), (600, 3, 16), (8, 200, 208), (8, 131, 257)])
def test_kernel_matches_torch(device, heads, rows, cols):
    for causal, in_tokens in ((False, False), (True, False), (True, True)):
        for name, vary in VARIANTS.items():
            p = vary(drawn(device, heads, rows, cols, causal, in_tokens))
            for ours, expected in zip(build_in_kernel(p), build_in_torch(p), strict=True):
                assert torch.equal(ours, expected), (name, causal, in_tokens)

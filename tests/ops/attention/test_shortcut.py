"""A repeated call skips its checks and planning, and must still do exactly what the whole way does."""

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from sparsetile.ops.attention import api
from sparsetile.ops.attention.shortcut import Shortcut
from sparsetile.runtime import compiler

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason="needs NVRTC")


@pytest.fixture
def launched(launches, monkeypatch):
    """Makes a call. Returns its launch without the results' addresses, and whether it took a shortcut."""
    taken, forward = [], Shortcut.forward
    monkeypatch.setattr(api, "_shortcuts", {})
    monkeypatch.setattr(Shortcut, "forward", lambda *arguments: taken.append(1) or forward(*arguments))

    def run(*arguments, **options):
        taken.clear()
        out = (sparsetile.attention if len(arguments) == 3 else sparsetile.attention_varlen)(*arguments, **options)
        assert launches[-1][2].pop("out_map")[-1] == out.data_ptr() and launches[-1][2].pop("lse")
        assert out.requires_grad == arguments[0].requires_grad
        return launches[-1], bool(taken)

    return run


def qkv(dtype=torch.float16):
    return torch.randn(3, 2, 256, 4, 64).to(dtype).unbind()


def mask(block=128, heads=4):
    return BlockMask.from_dense(torch.rand(2, heads, 256 // block, 256 // block) < 0.5, block)


def packed(dtype=torch.int32):
    starts = (torch.tensor([0, 256, 512], dtype=dtype) for _ in "qk")
    return *(x.flatten(0, 1) for x in qkv()), *starts, 256, 256


CALLS = [
    lambda: (qkv(), {}),
    lambda: (qkv(torch.bfloat16), {}),
    lambda: ([x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv()], {}),
    lambda: (qkv(), {"causal": True}),
    lambda: (qkv(), {"window": (5, None)}),
    lambda: (qkv(), {"window": (None, 5)}),
    lambda: (qkv(), {"window": (5, None), "sink_tokens": 3}),
    lambda: (qkv(), {"scale": 0.5}),
    lambda: (qkv(), {"softcap": 0.5}),
    lambda: (qkv(), {"block_mask": mask()}),
    lambda: (qkv(), {"block_mask": mask(64)}),
    lambda: (qkv(), {"block_mask": mask(heads=1)}),
    lambda: ([x.clone().requires_grad_() for x in qkv()], {"scale": 2.0}),
    lambda: (packed(), {}),
    lambda: (packed(), {"block_mask": mask()}),
]


def test_launches_are_those_of_the_whole_way(launched):
    calls = [draw() for draw in CALLS]
    expected = []
    for arguments, options in calls:
        api._shortcuts.clear()
        expected.append((launched(*arguments, **options)[0], True))
    api._shortcuts.clear()
    for arguments, options in (draw() for draw in CALLS):
        assert not launched(*arguments, **options)[1]
    assert [launched(*arguments, **options) for arguments, options in calls] == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda: (qkv(), {"dropout": 0.5}),
        lambda: (qkv(), {"scale": -1.0}),
        lambda: (qkv(), {"sink_logits": torch.zeros(4)}),
        lambda: (qkv(), {"window": (torch.full((4,), 3), 0)}),
        lambda: (qkv(), {"window": [3, 0]}),
        lambda: (qkv(), {"block_mask": BlockMask(mask().keep.mT, 128)}),
        lambda: (packed(dtype=torch.int64), {}),
    ],
)
def test_calls_that_need_more_than_a_launch_take_the_whole_way(launched, draw):
    arguments, options = draw()
    assert not any(launched(*arguments, **options)[1] for _ in range(2))


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"window": None}, {"window": (None,)}),
        ({"sink_tokens": 1}, {"sink_tokens": True}),
        ({"block_mask": None}, {"block_mask": False}),
        ({"block_mask": mask()}, {"block_mask": BlockMask(mask().keep, 128, needs_causal=True)}),
    ],
)
def test_a_bad_call_is_refused_after_a_like_good_one(launched, good, bad):
    launched(*qkv(), **good)
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        launched(*qkv(), **bad)

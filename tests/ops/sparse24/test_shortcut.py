"""A repeated product skips its checks and planning, and must still do exactly what the whole way does."""

import pytest
import torch

from sparsetile import SparseLinear, compress_2_4, sparse_linear, sparse_matmul
from sparsetile.ops.sparse24 import api, shortcut
from sparsetile.ops.sparse24.cuda import hopper
from sparsetile.runtime import compiler
from sparsetile.runtime.tensor_map import TensorMapLayout
from tests.ops.sparse24.oracle import draw, draw_2_4

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason="needs NVRTC")


@pytest.fixture
def launched(launches, monkeypatch):
    """Makes a call. Returns its launch and its result's form, and whether it took a shortcut."""
    whole, multiply = [], api.multiply
    monkeypatch.setattr(shortcut, "shortcuts", {})
    monkeypatch.setattr(api, "multiply", lambda *arguments: whole.append(1) or multiply(*arguments))
    monkeypatch.setattr(TensorMapLayout, "at", lambda layout, address: (layout._shape, address))

    def run(function, arguments, options):
        whole.clear()
        out = function(*arguments, **options)
        assert launches[-1][2].pop("out") == out.data_ptr() or "out" in options
        return (launches[-1], out.shape, out.stride(), out.dtype), not whole

    yield run
    hopper.chosen_tiling.cache_clear()


def weight():
    return compress_2_4(draw_2_4(128, 96))


def in_place():
    c = draw(128, 200)
    return sparse_matmul, (weight(), draw(96, 200)), {"c": c, "beta": 1.0, "out": c}


CALLS = [
    lambda: (sparse_linear, (draw(200, 96), weight()), {}),
    lambda: (sparse_linear, (draw(2, 100, 96), weight()), {}),
    lambda: (sparse_linear, (draw(200, 128)[:, :96], weight()), {}),
    lambda: (sparse_linear, (draw(200, 96), weight(), draw(128)), {"activation": "relu"}),
    lambda: (sparse_linear, (draw(200, 96), weight()), {"x_scale": torch.rand(1), "weight_scale": torch.rand(128, 1)}),
    lambda: (sparse_linear, (draw(200, 96), weight()), {"out_dtype": torch.float32}),
    lambda: (sparse_linear, (draw(96, 96), weight()), {}),
    lambda: (sparse_matmul, (weight(), draw(96, 96)), {}),
    lambda: (sparse_matmul, (weight(), draw(96, 96)), {"alpha": 2.0}),
    in_place,
]


def test_launches_are_those_of_the_whole_way(launched):
    calls, expected = [make() for make in CALLS], []
    for call in calls:
        shortcut.shortcuts.clear()
        expected.append((launched(*call)[0], True))
    shortcut.shortcuts.clear()
    assert not any(launched(*make())[1] for make in CALLS)
    assert [launched(*call) for call in calls] == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: (sparse_linear, (draw(2, 100, 96).transpose(0, 1), weight()), {}),
        lambda: (sparse_linear, (draw(200, 97)[:, :96], weight()), {}),
        lambda: (sparse_linear, (draw(200, 96), weight()), {"x_scale": draw(200)}),
    ],
)
def test_calls_that_need_a_copy_take_the_whole_way(launched, make):
    call = make()
    assert not any(launched(*call)[1] for _ in range(2))


def test_addresses_and_gradients_are_looked_at_in_every_call(launched):
    a, flat = weight(), draw(128 * 200 + 8)
    aligned, shifted = (flat[start:][: 96 * 200].view(96, 200) for start in (8, 1))
    out, overlapping = draw(128, 200), flat[:-8].view(128, 200)
    launched(sparse_matmul, (a, aligned), {"out": out})
    assert not launched(sparse_matmul, (a, shifted), {"out": out})[1]
    assert not launched(sparse_matmul, (a, aligned), {"out": overlapping})[1]
    version = out._version
    assert launched(sparse_matmul, (a, aligned), {"out": out})[1] and out._version > version
    x = draw(200, 96)
    sparse_linear(x, a)
    assert sparse_linear(x.requires_grad_(), a).requires_grad


def test_each_address_reaches_the_kernel(launched, launches):
    """Packed parameters are kept for their addresses, so changing any one must give others."""
    make = {"x": lambda: draw(200, 96), "weight": weight, "bias": lambda: draw(128)}
    make |= {"x_scale": lambda: torch.rand(200), "weight_scale": lambda: torch.rand(128)}
    first = {name: new() for name, new in make.items()}
    launched(sparse_linear, (), first)
    for options in [first, *(first | {name: new()} for name, new in make.items()), first]:
        assert launched(sparse_linear, (), options)[1]
        tensors = options | {"packed": options["weight"]._packed}
        assert all(launches[-1][2][name] == tensors[name].data_ptr() for name in tensors.keys() - {"weight"})


@torch.no_grad()
def test_an_8_bit_layer_repeats_both_of_its_launches(launched, launches):
    layer, found = SparseLinear(96, 128, dtype=torch.int8), []
    for x in (draw(2, 100, 128)[..., :96] for _ in range(2)):
        ((product, *result), repeated), (kernel, blocks, values) = launched(layer, (x,), {}), launches[-2]
        assert values.pop("x") == x.data_ptr() and product[2].pop("x_map")[1] == values["q"]
        assert (product[2].pop("x"), product[2].pop("x_scale")) == (values.pop("q"), values.pop("scales"))
        found.append((repeated, product, result, kernel, blocks, values))
    assert found[1] == (True, *found[0][1:]) and not found[0][0]
    unaligned = draw(2, 100, 128)[..., 1:97]
    assert not launched(layer, (unaligned,), {})[1]

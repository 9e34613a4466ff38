"""`out` receives the result in place."""

import pytest
import torch

import sparsetile
from sparsetile import attention_with_cache
from tests.ops.attention.cache.caches import Scene, same

VIEWS = {
    "contiguous": lambda buffer, shape: buffer[8 : 8 + shape.numel()].view(shape),
    "gaps": lambda buffer, shape: buffer[: 2 * shape.numel()].view(*shape[:-1], -1)[..., ::2],
    "transposed": lambda buffer, shape: buffer[: shape.numel()].view(*shape[:-2], shape[-1], shape[-2]).mT,
}


def check_out(scene, layout, function=attention_with_cache):
    """The result has the bits of a call without `out`, and nothing around it changes."""
    expected, lse = scene.check()
    buffer, wanted = expected.new_full((2, 2 * expected.numel() + 8), 7.0)
    out = VIEWS[layout](buffer, expected.shape)
    VIEWS[layout](wanted, expected.shape).copy_(expected)
    results = scene.run(function, out=out)
    assert results[0] is out and same(buffer, wanted) and same(results[1], lse)


@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.parametrize(("capacity", "queries", "new"), [(32, 1, None), (640, 1, 0), (32, [1, 0], None)])
def test_any_strides(backend, device, layout, capacity, queries, new):
    check_out(Scene(device, [3, capacity - 9], capacity, queries, new), layout)


@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
@pytest.mark.parametrize("new", [0, 1])
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_compiled(device, layout, new, compiler):
    torch.compiler.reset()
    compiled = torch.compile(attention_with_cache, fullgraph=True, backend=compiler)
    check_out(Scene(device, [3, 20], 32, new=new), layout, compiled)


@pytest.mark.parametrize("new", [0, 1])
def test_opcheck(device, calls_run, new):
    scene = Scene(device, [3, 20], 32, new=new)
    for cache in scene.caches:
        cache.nan_to_num_()
    scene.run(out=torch.zeros_like(scene.q))
    operator = getattr(torch.ops.sparsetile, "attention_with_cache__into" + "_" * new)
    assert set(torch.library.opcheck(operator.default, tuple(calls_run[0][1])).values()) == {"SUCCESS"}
    assert calls_run[0][0].operation == "attention_with_cache"


def test_a_batch_without_sequences_gives_zeros(backend, device):
    q, cache = (torch.ones(shape, device=device).half() for shape in ((3, 4, 16), (0, 16, 1, 16)))
    bounds, out = torch.zeros(1, dtype=torch.int32, device=device), torch.ones_like(q).transpose(0, 1).contiguous()
    attention_with_cache(q, cache, cache, bounds[:0], cu_seqlens_q=bounds, max_seqlen_q=1, out=out.transpose(0, 1))
    assert not out.any()


def test_the_kernel_writes_straight_to_a_contiguous_tensor(launches):
    scene = Scene("cpu", [3, 20], 32, new=0)
    out = torch.empty_like(scene.q)
    with sparsetile.use_backend("portable"):
        scene.run(out=out)
    assert [launch.arguments["results"].out.data is out for launch in launches] == [True]


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (torch.zeros(2, 1, 4, 8).half(), ValueError, r"out must have shape \(2, 1, 4, 16\)"),
        (torch.zeros(2, 1, 4, 16), TypeError, "out must have dtype torch.float16"),
        (torch.zeros(16).half().expand(2, 1, 4, 16), ValueError, "out is written to, so its elements must not share"),
        (torch.zeros(99).half().as_strided((2, 1, 4, 16), (32, 0, 8, 1)), ValueError, "out is written to"),
        (torch.zeros(2, 1, 4, 16).half().requires_grad_(), RuntimeError, "out cannot be given while a tensor requires"),
        (True, TypeError, "out must be a tensor"),
    ],
)
def test_refusals(out, error, message):
    with pytest.raises(error, match=message):
        Scene("cpu", [3, 20], 32).run(out=out)


def test_autograd_notices_the_write(device):
    scene = Scene(device, [3, 20], 32)
    out = torch.zeros_like(scene.q)
    loss = (out * torch.ones((), device=device, requires_grad=True)).sum()
    scene.run(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
def test_a_graph_replays_with_new_scales(device, layout):
    scene, graph = (
        Scene(device, [0, 37], 64, heads=(4, 2), page_size=16, scales=([1.0] * 2,) * 2),
        torch.cuda.CUDAGraph(),
    )
    scene.keywords["out"] = VIEWS[layout](scene.q.new_empty(2 * scene.q.numel()), scene.q.shape)
    scene.check()
    with torch.cuda.graph(graph):
        results = scene.run()
    for name in ("k_scale", "v_scale"):
        scene.keywords[name].uniform_(0.1, 0.5)
        scene.check(lambda *arguments, **keywords: graph.replay() or results)

"""The operator under opcheck, torch.compile, autocast, autograd and CUDA graphs."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad

from sparsetile import attention_with_cache
from tests.ops.attention.cache.caches import Scene


@pytest.mark.parametrize("page_size", [0, 16])
@pytest.mark.parametrize("new", [0, 1])
def test_opcheck(device, calls_run, page_size, new):
    scene = Scene(device, [3, 20], 32, new=new, page_size=page_size)
    for cache in scene.caches:
        cache.nan_to_num_()
    scene.run()
    operator = torch.ops.sparsetile.attention_with_cache_ if new else torch.ops.sparsetile.attention_with_cache
    results = torch.library.opcheck(operator.default, tuple(calls_run[0][1]))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_once_for_all_sizes(device):
    torch.compiler.reset()
    compiled = torch.compile(attention_with_cache, fullgraph=True, dynamic=True, backend="aot_eager")
    Scene(device, [3, 20, 7], 48, queries=2).check(compiled, causal=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        Scene(device, [3, 20, 7, 0, 70], 100, queries=7).check(compiled, causal=True)


def test_compiled_call_updates_two_views_of_one_buffer(device):
    def step(q, k_cache, v_cache, lengths, **keywords):
        return attention_with_cache(q, buffer[0], buffer[1], lengths, **keywords)

    torch.compiler.reset()
    scene = Scene(device, [3, 20], 32)
    buffer = torch.stack(scene.caches)
    scene.caches = list(buffer)
    scene.check(torch.compile(step, fullgraph=True, backend="aot_eager"))


def test_a_compiled_call_without_new_tokens_writes_nothing(device):
    scene, graphs = Scene(device, [9], 16, new=0), []
    q, *caches = (x.expand(3, -1, -1, -1) for x in (scene.q, *scene.caches))
    torch.compiler.reset()
    compiler = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))
    out = torch.compile(attention_with_cache, fullgraph=True, backend=compiler)(
        q, *caches, scene.cache_seqlens.expand(3)
    )
    torch.testing.assert_close(out, scene.check()[0].expand_as(out))
    assert "auto_functionalized" not in graphs[0] and caches[0]._version == scene.caches[0]._version


def test_autocast_casts_to_the_type_of_the_cache(device):
    scene = Scene(device, [3, 20], 32)
    expected = scene.check()[0]
    scene.q = scene.q.float()
    with torch.autocast(device.type, torch.bfloat16):
        out = scene.run(k=scene.keywords["k"].float())[0]
    assert out.dtype == torch.float16 and torch.equal(out, expected)


@pytest.mark.parametrize("new", [0, 1])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_forward_runs_with_gradients_on_and_backward_says_that_there_is_none(device, compiled, new):
    torch.compiler.reset()
    scene = Scene(device, [3, 20], 32, new=new)
    expected = scene.check()[0]
    scene.q.requires_grad_()
    out = scene.run(torch.compile(attention_with_cache, fullgraph=True, backend="aot_eager", disable=not compiled))[0]
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        out.sum().backward()


def test_forward_mode_is_refused(device):
    scene = Scene(device, [3, 20], 32)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        scene.q = forward_ad.make_dual(scene.q, torch.ones_like(scene.q))
        scene.run()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_no_transform_takes_the_missing_derivative_for_zero():
    (q, k, v), lengths = torch.randn(3, 2, 1, 5, 2, 8), torch.tensor([5])
    mapped = torch.vmap(lambda q: q + attention_with_cache(q, k[0], v[0], lengths))

    def nested(q):
        return torch.func.jvp(lambda y: y * mapped(q), (q,), (q,))[1]

    assert torch.equal(mapped(q)[1], q[1] + attention_with_cache(q[1], k[0], v[0], lengths))
    for function in (mapped, nested):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (q,), (q,))
    with pytest.raises(RuntimeError, match="has no backward pass"):
        torch.func.grad(lambda q: mapped(q).sum())(q)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        mapped(q.requires_grad_()).sum().backward()


@pytest.mark.filterwarnings("ignore")  # The compiler gives up, and says so.
def test_no_compiled_transform_takes_it_for_zero_either():
    (q, k, v), lengths = torch.randn(3, 2, 1, 5, 2, 8), torch.tensor([5])

    def layer(q):
        return q + attention_with_cache(q, k[0], v[0], lengths)

    def compiled(function, **options):
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", **options)

    with torch.no_grad():
        assert torch.equal(compiled(lambda q: torch.vmap(layer)(q), fullgraph=True)(q)[1], layer(q[1]))
    with pytest.raises(RuntimeError, match="has no backward pass"):
        compiled(torch.func.grad(lambda q: layer(q).sum()))(q[0])
    with pytest.raises(RuntimeError, match="has no backward pass"):
        compiled(lambda q: torch.vmap(layer)(q))(q.requires_grad_()).sum().backward()


def test_mapped_caches_are_appended_to():
    (q, k, v), caches, lengths = torch.randn(3, 2, 1, 5, 2, 8), torch.zeros(2, 2, 1, 9, 2, 8), torch.tensor([0])
    torch.vmap(lambda q, k, v, *caches: attention_with_cache(q, *caches, lengths, k=k, v=v))(q, k, v, *caches)
    assert torch.equal(caches[:, :, :, :5], torch.stack((k, v)))


def test_autograd_notices_the_append(backend, device):
    scene = Scene(device, [3, 20], 32)
    loss = (scene.caches[0] * torch.ones((), device=device, requires_grad=True)).sum()
    scene.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(backend, device):
    with torch.inference_mode():
        Scene(device, [3, 20], 32).check()


@pytest.mark.gpu
def test_graph_replays_follow_the_lengths(device):
    scene, graph = Scene(device, [600, 3], 1024), torch.cuda.CUDAGraph()
    scene.check()
    with torch.cuda.graph(graph):
        results = scene.run()

    def replay(*arguments, **keywords):
        graph.replay()
        return results

    for _ in range(3):
        scene.cache_seqlens += 1
        scene.lengths = [length + 1 for length in scene.lengths]
        for tensor in (scene.q, scene.keywords["k"], scene.keywords["v"]):
            tensor.normal_()
        scene.check(replay)

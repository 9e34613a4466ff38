"""Random cases with huge scores and bad values on the device, and tensors that are not what their memory says."""

import contextlib
from itertools import accumulate
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import sparsetile
from sparsetile.runtime import operation
from tests.faults import noting
from tests.ops.attention.cache.caches import Scene
from tests.ops.attention.fusing import always_fusing
from tests.ops.attention.oracle import evaluate, library_attention, naive_attention
from tests.stress.drawing import KERNELS, PORTABLE

_FUNCTIONS = (
    *("attention", "attention_varlen", "attention_with_cache", "select_blocks", "softmax", "softmax_backward"),
    *("moe_smoothquant", "sparse_linear", "sparse_matmul", "write_cache"),
    *("summarize_keys", "update_summaries", "select_decoding_blocks"),
)


class Wrapped(torch.Tensor):
    """Like the result of a functional collective, it has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


@contextlib.contextmanager
def disguising(d):
    """In one case of five, each public function gets one of its tensors as a subclass, or as a lazily negated view."""

    def disguised(function):
        def call(*arguments, **keywords):
            given = {**dict(enumerate(arguments)), **keywords}
            at = d.random.choice([key for key, value in given.items() if type(value) is torch.Tensor])
            x = given[d.note("disguised", at)]
            given[at] = torch._neg_view(-x) if x.requires_grad else Wrapped(x)
            results = function(*[given.pop(key) for key in range(len(arguments))], **given)
            return tree_map_only(Wrapped, lambda result: result.inner, results)

        return call

    with contextlib.ExitStack() as stack:
        for name in _FUNCTIONS if d.random.random() < 0.2 else ():
            stack.enter_context(mock.patch.object(sparsetile, name, disguised(getattr(sparsetile, name))))
        yield


def _packed(d, batch, longest):
    dtype, dim = d.floats(fp32=False), d.pick("dim", (64, 128), KERNELS)
    lengths = [d.lengths(side, batch, longest) for side in ("queries", "keys")]
    q, k, v = (d.randn(sum(lengths[side > 0]) + 2, 2, dim, dtype=dtype) for side in range(3))
    return [q, k, v, *(d.ints([0, *accumulate(side)]) for side in lengths), *map(max, lengths)]


def _fusing(d):
    return always_fusing() if d.backend == "hopper" and d.flag("always fused") else contextlib.nullcontext()


def huge_scores(d):
    """A row whose largest score stands clear of the next is that key's value. Everything is finite."""
    q, k, *rest = _packed(d, 2, 100 if d.interpreted else 500)
    size = d.pick("size", (2**7, 2**10, 2**14) if q.dtype == torch.float16 else (2**7, 2**15, 2**30))
    inputs, options = (q.clamp(-3.9, 3.9) * size, k.clamp(-3.9, 3.9) * size, *rest), {"causal": d.flag("causal")}
    with _fusing(d):
        results = evaluate(library_attention, *inputs, **options)
    exact, softer = (
        evaluate(naive_attention, *inputs, cast=torch.float64, backward=False, scale=scale, **options)["out"]
        for scale in (q.shape[-1] ** -0.5, 256 / size**2)
    )
    clear = (exact - softer).abs().amax(-1) < 1e-6
    torch.testing.assert_close(
        results.pop("out")[clear].double(), exact[clear], rtol=torch.finfo(q.dtype).eps, atol=1e-5
    )
    assert not results.pop("lse").isnan().any() and all(x.isfinite().all() for x in results.values())


def _assert_nan_or_as_before(actual, clean, name):
    """Returns which rows are NaN."""
    spoiled = actual.isnan().flatten(1).all(1)
    size = clean.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual[~spoiled], clean[~spoiled], rtol=0, atol=size / 64, msg=lambda m: f"{name}: {m}")
    return spoiled


def _unchecked():
    return mock.patch.object(operation, "checks_values", lambda tensor: False)


def bad_offsets(d):
    batch, side = d.pick("batch", (1, 3, 6, 40)[: 3 if d.interpreted else 4]), d.pick("side", (0, 1))
    inputs, options = _packed(d, batch, 30 if d.interpreted else 300), {"causal": d.flag("causal")}
    with _fusing(d), _unchecked():
        clean = evaluate(library_attention, *inputs, **options)
        starts, entry = inputs[3].tolist(), d.pick("entry", range(batch + 1))
        offsets, tokens = inputs[3 + side].tolist(), len(inputs[side])
        if d.pick("kind", ("offset", "offset", "max_seqlen")) == "offset":
            falling = [offsets[entry - 1] - 1] if entry else []
            inputs[3 + side][entry] = d.pick("value", [-1, tokens + 1, 2**31 - 1, -(2**31), *falling])
            message, before = f"cu_seqlens_{'qk'[side]}", starts[max(entry - 2, 0)] * (entry > 1)
            must = slice(starts[max(entry - 1, 0)], starts[min(entry + 1, batch)])
        else:
            longest = [b - a for a, b in zip(offsets, offsets[1:], strict=False)].index(inputs[5 + side])  # noqa: RUF007
            inputs[5 + side] -= 1
            message, before, must = f"max_seqlen_{'qk'[side]}", starts[longest], slice(*starts[longest : longest + 2])
        with noting(message):
            results = evaluate(library_attention, *inputs, **options)
    for name, actual in results.items():
        spoiled = _assert_nan_or_as_before(*(x.mT if name == "lse" else x for x in (actual, clean[name])), name)
        assert name in ("dk", "dv") or (spoiled[must].all() and not spoiled[:before].any()), name


def bad_pages(d):
    page_size, queries = d.pick("page", (0, 16, 48), PORTABLE), d.pick("queries", (1, 20), PORTABLE)
    lengths = d.note("lengths", [d.length("length", 550) for _ in range(3)])
    scene = Scene(d.device, lengths, 576, queries, page_size=page_size, rows=None if page_size else [2, 0, 1])
    scene.caches = [d.guards.place("cache", cache, written=True) for cache in scene.caches]
    clean, b = scene.check(sparsetile.attention_with_cache)[0], d.pick("sequence", range(3))
    name = d.pick("argument", ("cache_seqlens", "block_table" if page_size else "cache_rows"))
    if name == "cache_seqlens":
        scene.cache_seqlens[b] = d.pick("value", (-25, 577 - queries, 2**31 - 1))
    else:
        at = (b, d.random.randrange(lengths[b] + queries) // page_size) if page_size else b
        scene.keywords[name][d.note("entry", at)] = d.pick("value", (-1, len(scene.caches[0]), 2**31 - 1))
    with _unchecked(), noting(name):
        out = scene.run(sparsetile.attention_with_cache)[0]
    assert _assert_nan_or_as_before(out, clean, "out").tolist() == [other == b for other in range(3)]

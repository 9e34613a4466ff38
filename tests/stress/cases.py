"""One random case of each operation, held against that operation's oracle."""

from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from unittest import mock

import torch
from torch.utils._pytree import tree_map

import sparsetile
from sparsetile import BlockMask
from sparsetile.compat.flash_attn.ops.triton.rotary import apply_rotary
from sparsetile.ops.attention.mask_building.call import Patterns
from sparsetile.ops.attention.mask_building.operation import FROM_PATTERNS, mask_backend
from sparsetile.ops.attention.mask_parts import keep_as_bytes
from tests.faults import noting
from tests.ops.attention.cache.caches import FP8, Scene, check_writing
from tests.ops.attention.fusing import always_fusing
from tests.ops.attention.int8.rounding import check_int8
from tests.ops.attention.masks import CUTTING, Known, Masks, short_lists
from tests.ops.attention.oracle import check_attention
from tests.ops.attention.selection import scenes
from tests.ops.attention.summaries.oracle import check_step
from tests.ops.moe import oracle as moe
from tests.ops.moe import test_experts
from tests.ops.rotary import oracle as rotary_oracle
from tests.ops.softmax import oracle as softmax_oracle
from tests.ops.sparse24 import oracle as sparse
from tests.poison import poison_free_memory
from tests.stress.drawing import KERNELS, PORTABLE


def unchecked():
    """Lets bad values in CPU tensors reach the back ends, as those in a GPU's do."""
    return mock.patch("sparsetile.runtime.operation.checks_values", lambda tensor: False)


def _head_dims(d, int8=False):
    if d.backend == "hopper":
        classes = (64, 64), (128, 128), (64, 64), (128, 128), (192, 128), (256, 256)
        widest, widest_v = d.pick("widest", classes[:2] if int8 else classes, KERNELS)
        narrowest_v = 8 if widest <= 128 else widest_v - 56
        return d.pick("dim", range(widest - 56, widest + 1, 8)), d.pick("dim_v", range(narrowest_v, widest_v + 1, 8))
    dims = (64, 64), (128, 128), (31, 59), (192, 128), (1, 8), (72, 256), (512, 264)
    return d.pick("dims", dims[:-1] if int8 else dims, PORTABLE)


def _block_mask(d, batch, heads, queries, keys):
    """`heads` are those of q and of k."""
    if not d.pick("masked", (True, True, True, False), PORTABLE):
        return None
    sides = (64, 128, 128, 192, 256) if d.backend == "hopper" else (16, 32, 64, 128, 192)
    block = d.pick("block_q", sides, PORTABLE), d.pick("block_k", sides, PORTABLE)
    planes = d.pick("mask batch", (1, batch)), d.pick("mask heads", (1, *heads), PORTABLE)
    masks, share = Masks(queries, keys, block, planes, d.device), d.pick("share", (0.2, 0.6, 0.9))
    storage = d.pick("storage", ("bytes", "bools", "lists", "own rows", "cut", "cut"), KERNELS)
    if storage == "cut":
        known = CUTTING[d.pick("kind", list(CUTTING), PORTABLE)](masks)
    elif storage == "own rows":
        lengths = d.note("owned", [d.random.choice((queries, d.random.randint(0, queries))) for _ in range(batch)])
        known = masks.over(batch, planes[1]).blocks(share, listed=d.flag("listed", KERNELS), lengths=lengths)
    else:
        known = masks.blocks(share, listed=storage == "lists")
    mask = BlockMask(known.keep.bool(), block) if storage == "bools" else BlockMask.of(known.parts)
    return Known(tree_map(partial(d.guards.place, "block_mask"), mask), known.pairs)


def _attention_options(d, batch, heads, key_heads, queries, keys):
    """Those that the cache's function has too."""
    options = {"causal": d.flag("causal"), "block_mask": _block_mask(d, batch, (heads, key_heads), queries, keys)}
    options["scale"] = d.pick("scale", (None, None, 0.05, -0.1))
    window = d.pick("window", (None, "shared", "for each head"), PORTABLE)
    if window:
        left, sinks = (
            d.note(name, [d.random.randint(low, keys) for _ in range(heads)])
            for name, low in (("left", -1), ("sinks", 0))
        )
        left, sinks = (x[0] if window == "shared" else d.guards.place("window", d.ints(x)) for x in (left, sinks))
        options |= {"window": (left, d.pick("right", (None, 0, 37))), "sink_tokens": sinks}
    if d.pick("softcap", (False, False, True), KERNELS):
        options["softcap"] = 3.0
    if d.pick("alibi", (False, False, True), KERNELS):
        options["alibi_slopes"] = d.guards.place("alibi_slopes", d.randn(batch, heads).abs() / 32)
    if d.flag("sink_logits", PORTABLE):
        options["sink_logits"] = d.guards.place("sink_logits", d.randn(heads))
    return options


def attention(d, packed=False, int8=False):
    longest, most = (100, 2) if d.interpreted else (700, 3) if d.device.type == "cuda" else (300, 3)
    dtype, (dim, dim_v) = d.floats(fp32=d.backend == "torch" if int8 else d.backend != "hopper"), _head_dims(d, int8)
    batch, key_heads = d.pick("batch", range(1, most + 1)), d.pick("key heads", range(1, most))
    heads = key_heads * d.pick("group", range(1, most + 1))
    if packed:
        lengths, spare = [d.lengths(side, batch, longest) for side in ("queries", "keys")], d.pick("spare", (0, 3))
        queries, keys = (max(side) + d.pick("overestimate", (0, 0, 70)) for side in lengths)
        bounds = [d.guards.place("cu_seqlens", d.ints([0, *accumulate(side)])) for side in lengths]
        packing, (rows, columns) = (*bounds, queries, keys), [(sum(side) + spare,) for side in lengths]
    else:
        queries, keys = d.length("queries", longest), d.length("keys", longest)
        packing, rows, columns = (), (batch, queries), (batch, keys)
    shapes = {"q": (*rows, heads, dim), "k": (*columns, key_heads, dim), "v": (*columns, key_heads, dim_v)}
    inputs = [d.lay_out(name, d.randn(*shape, dtype=dtype)) for name, shape in shapes.items()]
    options = _attention_options(d, batch, heads, key_heads, queries, keys)
    if int8:
        return _in_8_bits(d, (*inputs, *packing), options, (d.pick("bias batch", (1, batch)), 1, 1, keys))
    if d.pick("dropout", (False, False, True), KERNELS):
        # These scale by a power of two. Else a row with one key has a rounding error that plain PyTorch lacks.
        options |= {"dropout": d.pick("dropout rate", (0.5, 0.75)), "seed_offset": torch.randint(2**62, (2,))}
    options |= {"through_lse": d.flag("through_lse", PORTABLE), "deterministic": d.flag("deterministic")}
    options["bias"] = bias = _bias(d, (batch, heads, queries, keys), dtype)
    if d.backend == "hopper" and bias is not None and bias.is_floating_point():  # It refuses these two gradients.
        options["deterministic"] &= bias.shape == (batch, heads, queries, keys)
        if max(dim, dim_v) > 128:
            options.pop("softcap", None)
    with always_fusing() if d.backend == "hopper" and d.pick("always fused", (True, True, False)) else nullcontext():
        check_attention(*inputs, *packing, **options)


def _bias(d, scores, dtype):
    kind = d.pick("bias", (None, None, None, dtype, torch.float32, torch.bool), KERNELS)
    if kind is None:
        return None
    sizes = dict(zip(("batch", "heads", "queries"), scores, strict=False))
    shape = *(size if d.flag(f"bias has {name}", PORTABLE) else 1 for name, size in sizes.items()), scores[3]
    valid = torch.arange(shape[3], device=d.device) < d.pick("unpadded", (shape[3], d.random.randint(0, shape[3])))
    values = d.flags(*shape) & valid if kind == torch.bool else d.randn(*shape, dtype=kind).where(valid, -torch.inf)
    return d.lay_out("bias", values)


def _in_8_bits(d, inputs, options, bias_shape):
    if bias := d.pick("bias", (None, None, "float", "bool"), KERNELS):
        valid = d.flags(*bias_shape)
        values = valid if bias == "bool" else d.randn(*bias_shape, dtype=inputs[0].dtype).where(valid, -torch.inf)
        options["bias"] = d.lay_out("bias", values)
    check_int8(d.backend, *inputs, **options)


def attention_varlen(d):
    attention(d, packed=True)


def int8_attention(d):
    attention(d, packed=d.flag("packed", PORTABLE), int8=True)


def _cache_scales(d, heads):
    """None for a cache that is not fp8."""
    kind = d.pick("fp8 scales", (None, None, "numbers", "for each head"), KERNELS)
    scales = [[d.random.uniform(0.004, 2) for _ in range(heads)] for _ in "kv"]
    return kind and d.note("scales", [own[0] if kind == "numbers" else own for own in scales])


def write_cache(d):
    """Some slots may be bad."""
    pages, page_size, heads = d.length("pages", 9), d.length("page", 70), d.pick("heads", (1, 2, 3))
    tokens, dtype, scales = d.length("tokens", pages * page_size, least=0), d.floats(), _cache_scales(d, heads)
    dims, slots = _head_dims(d), torch.randperm(pages * page_size)[:tokens]
    slots[torch.rand(tokens) < 0.2] = d.pick("other slot", (-1, -1, -2, pages * page_size, 2**31 - 1))
    caches = [d.randn(pages, page_size, heads, dim, dtype=FP8 if scales else dtype) for dim in dims]
    caches = [d.lay_out(f"{name}_cache", x, written=True) for name, x in zip("kv", caches, strict=True)]
    new = [d.lay_out(name, d.randn(tokens, heads, dim, dtype=dtype)) for name, dim in zip("kv", dims, strict=True)]
    scales = [d.lay_out("scale", torch.tensor(x, device=d.device)) if isinstance(x, list) else x for x in scales or ()]
    bad = ((slots < -1) | (slots >= pages * page_size)).any()
    slots = d.lay_out("slots", slots.to(d.device, d.pick("slot dtype", (torch.int32, torch.int64), PORTABLE)))
    with unchecked(), noting("write_cache was given slots") if bad else nullcontext():
        check_writing(caches, *new, slots, *scales, function=sparsetile.write_cache)


def attention_with_cache(d):
    hopper = d.backend == "hopper"
    batch, capacity = d.pick("batch", (1, 2, 3)), d.pick("capacity", (192, 576, 2304) if hopper else (192, 576))
    most = d.pick("most queries", (1, 4, 40, 150) if hopper else (1, 4, 40), PORTABLE)
    queries = d.note("queries", [most, *(d.random.randint(0, most) for _ in range(batch - 1))])
    lengths = d.note("lengths", [d.length("length", capacity - max(most, 40), least=0) for _ in range(batch)])
    heads, page_size = (
        d.pick("heads", ((2, 2), (3, 1), (8, 2)), PORTABLE),
        d.pick("page", (0, 0, 16, 48, 192), PORTABLE),
    )
    rows = d.random.sample(range(batch + 2), batch) if not page_size and d.flag("rows", PORTABLE) else None
    starts = [d.random.randint(0, length) for length in lengths] if d.flag("starts", PORTABLE) else None
    starts = None if hopper and page_size else starts
    queries, new = queries if d.flag("packed", PORTABLE) else most, d.pick("new", (None, 0, 3), PORTABLE)
    dims, scales = _head_dims(d), _cache_scales(d, heads[1])
    dims = tuple(dim + dim % 16 for dim in dims) if hopper and scales else dims
    sizes = {"heads": heads, "dims": dims, "dtype": d.floats(fp32=not hopper), "page_size": page_size}
    scene = Scene(d.device, lengths, capacity, queries, new, rows=rows, starts=starts, scales=scales, **sizes)
    scene.q, scene.cache_seqlens = d.lay_out("q", scene.q), d.guards.place("cache_seqlens", scene.cache_seqlens)
    layouts = {"written": True} | ({"unaligned": ()} if hopper else {})
    scene.caches = [d.lay_out(f"{name}_cache", x, **layouts) for name, x in zip("kv", scene.caches, strict=True)]
    for name, value in scene.keywords.items():
        if isinstance(value, torch.Tensor):
            scene.keywords[name] = d.lay_out(name, value) if name in ("k", "v") else d.guards.place(name, value)
    if d.flag("out"):
        result = scene.q.new_full((*scene.q.shape[:-1], scene.caches[1].shape[-1]), torch.nan)
        scene.keywords["out"] = d.lay_out("out", result, written=True)
    scene.check(sparsetile.attention_with_cache, **_attention_options(d, batch, *heads, most, capacity))


def select_blocks(d):
    sides, longest = (16, 32, 64, 128, 192), 300 if d.interpreted else 900
    options = {"method": d.pick("method", ("antidiagonal", "pooled"), PORTABLE), "causal": d.flag("causal", PORTABLE)}
    options["block_size"] = d.pick("block_q", sides, PORTABLE), d.pick("block_k", sides, PORTABLE)
    options |= {"stride": d.pick("stride", (8, 16), PORTABLE), "top_k": d.pick("top_k", (None, 1, 6))}
    options |= {"top_p": d.pick("top_p", (None, 0.3, 0.7, 1.0)), "lookahead": d.flag("lookahead", PORTABLE)}
    shape = {"heads": d.pick("heads", ((1, 1), (2, 2), (3, 1))), "dim": d.pick("dim", (8, 64, 111, 128), PORTABLE)}
    shape["dtype"], batch = d.floats(), d.pick("batch", (1, 2))
    options |= {"share_heads": d.flag("share_heads", PORTABLE), "return_scores": d.flag("return_scores", PORTABLE)}
    if d.flag("top_k for each head", PORTABLE):
        options["top_k"] = [4, 1, 7][: shape["heads"][options["share_heads"]]]
    if d.flag("packed", PORTABLE):
        lengths = (d.lengths(side, batch + 1, longest) for side in ("queries", "keys"))
        q, k, packing = scenes.draw_packed(d.device, *lengths, spare=d.pick("spare", (0, 3)), **shape)
    else:
        lengths = (d.length(side, longest, least=0) for side in ("queries", "keys"))
        (q, k), packing = scenes.draw(d.device, *lengths, batch=batch, **shape), None
    q, k = d.lay_out("q", q), d.lay_out("k", k)
    with short_lists() if d.flag("short lists") else nullcontext():
        keep = scenes.check(q, k, packing, select=sparsetile.select_blocks, **options)  # It may be disguised.
        if packing and d.flag("bad length"):
            _select_with_a_bad_length(d, q, k, packing, options, keep)


def select_among_whole_groups(d):
    """Calls that the Hopper kernel takes, and long enough to reach it beside their edges."""
    stride, dim = d.pick("stride", (8, 16), KERNELS), d.pick("dim", (40, 128), KERNELS)
    blocks = d.pick("block_q", (64, 128, 192), KERNELS), d.pick("block_k", (64, 128, 256), KERNELS)
    options = {name: d.flag(name, KERNELS) for name in ("causal", "lookahead", "share_heads")}
    options |= {"stride": stride, "block_size": blocks, "top_p": d.pick("top_p", (0.3, 0.9)), "return_scores": True}
    rests = (0, 0, 1, stride - 1)
    lengths = (stride * d.random.randint(1, 400) + d.random.choice(rests) for _ in "qk")
    batch, heads = d.pick("batch and heads", ((1, (1, 1)), (2, (1, 1)), (1, (2, 1)), (1, (2, 2))))
    shape = {"batch": batch, "heads": heads, "dim": dim, "dtype": d.floats(fp32=False)}
    q, k = scenes.draw(d.device, *d.note("lengths", list(lengths)), **shape)
    q, k = (d.lay_out(name, x, unaligned=()) for name, x in (("q", q), ("k", k)))
    scenes.check(q, k, select=sparsetile.select_blocks, **options)


def _select_with_a_bad_length(d, q, k, packing, options, keep):
    """An entry outside the tokens spoils the two sequences beside it, and may spoil the one beyond either."""
    name, entry = d.pick("bad side", ("cu_seqlens_q", "cu_seqlens_k")), d.pick("bad entry", range(len(keep) + 1))
    value = d.pick("bad value", (-1, -(2**31), len(q) + len(k) + 1, 2**31 - 1))
    packing[name][entry] = value
    with unchecked(), noting(f"select_blocks was given {name}"):
        found = sparsetile.select_blocks(q, k, **packing, **options | {"return_scores": False})
    first, last = (entry - 1, entry) if value < 0 else (entry, entry + 1)
    scenes.assert_spoiled(found, keep, slice(max(first - 1, 0), last + 1))


def _cache_to_choose_from(d, lengths, capacity, queries, new, **more):
    heads, dtype = d.pick("heads", ((1, 1), (4, 2), (3, 1))), d.floats()
    more["dims"] = (d.pick("dim", (24, 64, 111, 128), PORTABLE), 16)
    if d.flag("fp8", PORTABLE):
        more["scales"] = d.pick("k_scale", (0.5, [0.03, 2.0][: heads[1]]), PORTABLE), None
    scene = Scene(d.device, lengths, capacity, queries, new, heads=heads, dtype=dtype, **more)
    scene.q, scene.caches[0] = d.lay_out("q", scene.q), d.lay_out("k_cache", scene.caches[0], written=new != 0)
    return scene


def select_from_cache(d):
    capacity, batch, page_size = 384, d.pick("batch", (1, 2, 3)), d.pick("page size", (0, 16, 48), PORTABLE)
    queries = d.lengths("queries", batch, 150) if d.flag("packed", PORTABLE) else d.length("queries", 150)
    scene = _cache_to_choose_from(d, d.lengths("keys", batch, capacity), capacity, queries, 0, page_size=page_size)
    options = {"method": d.pick("method", ("antidiagonal", "pooled"), PORTABLE), "causal": d.flag("causal", PORTABLE)}
    options |= {"top_k": d.pick("top_k", (None, 1, 4)), "top_p": d.pick("top_p", (None, 0.3, 0.7))}
    options |= dict.fromkeys(("share_heads", "return_scores"), d.flag("shared scores", PORTABLE))
    with short_lists() if d.flag("short lists") else nullcontext():
        scenes.check_cache(scene, block_size=64, **options)


def sparse_decoding(d):
    page_size, queries = d.pick("page size", (0, 16, 48), PORTABLE), d.length("queries", 16)
    capacity = 48 * d.pick("capacity", range(8, 16 if d.interpreted else 200)) - (not page_size) * d.length("odd", 15)
    lengths = d.note("lengths", [d.random.randint(0, capacity - queries) for _ in range(d.pick("batch", (1, 2)))])
    starts = d.note("starts", [d.random.randint(0, n // 2) for n in lengths]) if d.flag("starts", PORTABLE) else None
    scene = _cache_to_choose_from(d, lengths, capacity, queries, None, page_size=page_size, starts=starts)
    options = {"top_k": d.pick("top_k", (1, 4, 6, 30)), "share": d.pick("share", (0, 0.1, 0.5))}
    options |= {"block_size": d.pick("block", (64, 64, 128)), "local_tokens": d.pick("local", (16, 17, 100))}
    check_step(scene, attend=False, **options)


def block_masks(d):
    """Both constructors, from one pattern. Some rows may hold a bad value."""
    rows = d.note("rows", [d.random.randint(1, 5) for _ in range(d.pick("rank", (1, 2, 3)))])
    columns, width = d.length("columns", 600), d.length("width", 100)
    indices, counts = torch.randint(-1, columns, (*rows, width)), torch.randint(1, width + 1, rows)
    listed = indices.masked_fill(torch.arange(width) >= counts[..., None], -1)
    expected = (listed[..., None] == torch.arange(columns)).any(-2).byte()
    numbers = expected.to(d.pick("dtype", (torch.int8, torch.int64, torch.bfloat16, torch.float32)))
    bad = torch.rand(rows) < d.pick("share of bad rows", (0, 0.3))
    numbers[..., d.random.randrange(columns)][bad] = d.pick("bad number", (-1, 2, 100))
    if d.flag("bad counts"):
        counts[bad] = d.pick("bad count", (-1, width + 1, 2**31 - 1))
    else:
        indices[..., 0][bad] = d.pick("bad index", (-2, columns, 2**31 - 1, -(2**31)))
    expected[bad], integers = 2, d.pick("index dtype", (torch.int32, torch.int64))
    lists = [d.lay_out(name, x.to(d.device, integers)) for name, x in (("indices", indices), ("counts", counts))]
    for build in (
        partial(BlockMask.from_dense, d.lay_out("keep", numbers.to(d.device))),
        partial(BlockMask.from_indices, *lists, key_blocks=columns),
    ):
        with unchecked(), noting(build.func.__name__) if bad.any() else nullcontext():
            keep = keep_as_bytes(build().parts)
        assert torch.equal(keep.cpu().view(expected.shape), expected)


def range_masks(d):
    """Any integers are valid."""
    queries, keys = d.length("queries", 600, least=0), d.length("keys", 600, least=0)
    shape, sides = (*d.pick("planes", ((), (3,), (2, 3), (2, 1))), queries), []
    for name in ("starts", "ends"):
        dtype = d.pick(f"{name} dtype", (torch.int16, torch.int32, torch.int64))
        values, limits = torch.randint(-9, keys + 9, shape, dtype=dtype), torch.iinfo(dtype)
        values[torch.rand(shape) < 0.05] = d.pick(f"extreme {name}", (limits.min, limits.max))
        sides.append(d.lay_out(name, values.to(d.device)))
    j, seen = torch.arange(keys, device=d.device), BlockMask.from_ranges(*sides, keys).to_tokens(queries, keys)
    assert torch.equal(seen.view(*shape, keys), (sides[0][..., None] <= j) & (j < sides[1][..., None]))


def head_patterns(d):
    """Bad heads are marked, and the others are what they are without them."""
    heads, batch, rows, columns = (d.length(name, 20) for name in ("heads", "batch", "rows", "columns"))
    starts = [d.ints([0, *accumulate(d.lengths(name, batch, 128 * n))]) for name, n in (("q", rows), ("k", columns))]
    types = d.note("types", [d.random.choice((-1, 0, 2, 3)) for _ in range(heads)])
    sizes, base = torch.randint(4, (heads, 2)), d.lay_out("base", d.flags(batch, 3, rows, columns))
    rest = heads, rows, columns, d.flag("causal"), False
    expected, _, _ = FROM_PATTERNS(
        Patterns(d.ints(types), d.ints(sizes.flatten().tolist()), base, *starts, *rest, "torch")
    )
    head, argument = d.pick("bad head", range(heads)), d.pick("bad", (None, "head_mask_type", "streaming_info"))
    if argument:
        types[head] = d.pick("plane", (4, 2**31 - 1)) if argument == "head_mask_type" else -1
        sizes[head, d.random.randrange(2)], expected[:, head] = -1, 2
    tensors = [d.lay_out(name, d.ints(x)) for name, x in (("types", types), ("sizes", sizes.flatten().tolist()))]
    with unchecked(), noting(argument) if argument else nullcontext():
        keep, _, _ = FROM_PATTERNS(Patterns(*tensors, base, *starts, *rest, mask_backend()))
    assert torch.equal(keep, expected)


def softmax(d):
    widest = d.pick("widest", (8, 128, 1024, 4096, 32768, 65536), KERNELS)
    width = d.random.randint(widest // 2 + 1, widest)
    width += -width % d.pick("width unit", (1, 8), KERNELS)
    leading = [d.random.randint(1, 2 if widest > 1024 else 5) for _ in range(d.pick("rank", (2, 3, 4), PORTABLE) - 1)]
    shape, dtype, inplace = d.note("shape", (*leading, width)), d.floats(), d.flag("inplace")
    options = {"scale": d.pick("scale", (1.0, 0.125, -1.5))}
    if d.flag("causal", PORTABLE):
        options |= {"causal": True, "causal_offset": d.pick("offset", (None, 0, -1, width // 2))}
    mask = d.pick("mask", (None, "bool", "float", "fp32", "key_mask"), KERNELS)
    if mask == "key_mask":
        options["key_mask"] = d.guards.place("key_mask", d.flags(shape[0], width))
    elif mask:
        sizes = d.note("mask shape", [*(d.random.choice([1, size]) for size in leading), width])
        values = (
            d.flags(*sizes) if mask == "bool" else d.randn(*sizes, dtype=dtype if mask == "float" else torch.float32)
        )
        options["mask"] = d.lay_out("mask", values, unaligned=("shifted by one",))
    x, grad = 3 * d.randn(*shape, dtype=dtype), d.randn(*shape, dtype=dtype)
    poison_free_memory(d.device)
    probs = sparsetile.softmax(d.lay_out("x", x, written=inplace), inplace=inplace, **options)
    softmax_oracle.assert_forward(probs, x, **options)
    arguments = d.lay_out("grad", grad, written=inplace), d.lay_out("probs", probs)
    result = sparsetile.softmax_backward(*arguments, scale=options["scale"], inplace=inplace)
    softmax_oracle.assert_backward(result, grad, probs, options["scale"])


def rotary(d):
    dim, width = d.pick("dims", ((128, 128), (64, 32), (80, 80), (59, 18), (256, 64), (2, 2)), PORTABLE)
    heads, batch = d.pick("heads", (1, 3, 8, 20), PORTABLE), d.pick("batch", (1, 2, 5))
    packed, interleaved, inplace = (d.flag(name, PORTABLE) for name in ("packed", "interleaved", "inplace"))
    longest, dtype, conjugate = 12 if d.interpreted else 300, d.floats(), d.flag("conjugate")
    lengths = d.lengths("lengths", batch, longest) if packed else [d.length("length", longest)] * batch
    firsts = d.note("offsets", [d.random.randint(0, 40) for _ in range(batch)])
    if d.flag("one offset", PORTABLE):
        offsets, firsts = firsts[0], firsts[:1] * batch
    else:
        offsets = d.guards.place("seqlen_offsets", d.ints(firsts))
    rows = max(first + length for first, length in zip(firsts, lengths, strict=True))
    cos, sin = rotary_oracle.tables(rows, width, d.device, d.pick("table dtype", (dtype, torch.float32), PORTABLE))
    positions = rotary_oracle.positions_of(lengths, firsts, d.device, packed)
    x = d.randn(*positions.shape, heads, dim, dtype=dtype)
    expected = rotary_oracle.rotated(x, cos, -sin if conjugate else sin, positions, interleaved)
    starts = d.guards.place("cu_seqlens", d.ints([0, *accumulate(lengths)])) if packed else None
    tensors = d.lay_out("x", x, written=inplace), d.lay_out("cos", cos), d.lay_out("sin", sin)
    poison_free_memory(d.device)
    out = apply_rotary(*tensors, offsets, starts, None, interleaved, inplace, conjugate)
    rotary_oracle.assert_matches(tensors[0] if inplace else out, expected)
    if torch.is_tensor(offsets) and d.flag("bad offset"):
        b, offsets = d.pick("sequence", [b for b, length in enumerate(lengths) if length]), offsets.clone()
        offsets[b] = d.pick("value", (-lengths[b], rows, 2**31 - 1))
        tensors[0].copy_(x)
        with unchecked(), noting("rotary was given seqlen_offsets"):
            out = apply_rotary(*tensors, offsets, starts, None, interleaved, inplace, conjugate)
        spoiled = slice(sum(lengths[:b]), sum(lengths[: b + 1])) if packed else b
        assert out[spoiled].isnan().all()
        out[spoiled] = expected[spoiled] = 0
        rotary_oracle.assert_matches(out, expected)


def _expert_ids(d, tokens, topk, experts):
    """Duplicates, and now and then an id just outside the range."""
    ids = torch.randint(experts, (tokens, topk))
    ids = torch.where(torch.rand(ids.shape) < 0.1, d.pick("invalid id", (-1, experts)), ids)
    return d.lay_out("topk_ids", ids.to(d.device, d.pick("ids dtype", (torch.int32, torch.int64), KERNELS)))


def moe_smoothquant(d):
    hidden, experts = d.pick("hidden", (13, 256, 1095, 2048, 4096, 17134), KERNELS), d.pick("experts", (1, 4, 32, 60))
    tokens, topk = d.length("tokens", 12 if d.interpreted else 200, least=0), d.pick("topk", (1, 2, 5, 8))
    if d.device.type == "cuda" and hidden <= 4096:  # From 1,024 tokens Hopper has a second kernel.
        tokens += d.pick("more tokens", (0, 1024))
    x, smooth, _ = moe.routed(tokens, hidden, experts, topk, d.device, d.floats())
    x, smooth, ids = d.lay_out("x", x), d.lay_out("smooth", smooth), _expert_ids(d, tokens, topk, experts)
    dtype, out = d.pick("quantised", (moe.INT8, moe.FP8), KERNELS), None
    if d.flag("out"):
        q, scales = torch.ones(tokens * topk, hidden, device=d.device).to(dtype), d.randn(tokens * topk)
        out = d.lay_out("q", q, written=True), d.lay_out("scales", scales, written=True)
    poison_free_memory(d.device)
    result = sparsetile.moe_smoothquant(x, smooth, ids, dtype=dtype, out=out)
    moe.assert_quantized(out or result, x, smooth, ids, dtype)


def quantized_experts(d):
    sizes = d.pick("sizes", ((4, 256, 128), (3, 141, 75), (9, 128, 320), (2, 656, 144)), KERNELS)
    has_fp8 = d.device.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    options = {"dtype": d.pick("quantised", (moe.INT8, moe.FP8)[: 1 + has_fp8], KERNELS)}
    options["activation"] = d.pick("activation", tuple(moe.ACTIVATIONS), KERNELS)
    layer = test_experts.build(d.device, sizes, **options)
    layer.load_state_dict(
        {name: d.guards.place(name, saved) for name, saved in layer.state_dict().items()}, assign=True
    )
    tokens = d.length("tokens", 24 if d.interpreted else 300, least=15)  # The check takes a median over them.
    if d.device.type == "cuda":  # Whole tiles, and the kernels that Hopper has for many tokens.
        tokens += d.pick("more tokens", (0, 400, 1100))
    topk = d.pick("topk", (1, 2, 3), KERNELS)
    x, _, weights = test_experts.inputs(layer, tokens, topk, d.floats())
    test_experts.check(layer, d.lay_out("x", x), _expert_ids(d, tokens, topk, sizes[0]), d.lay_out("weights", weights))


def _sparse_operands(d):
    dtype = d.pick("dtype", sparse.DTYPES, KERNELS)
    rows, tokens, columns = d.length("rows", 600), d.length("tokens", 300), d.length("columns", 2100)
    if d.flag("whole vectors"):  # Other sizes are padded in a copy.
        rows, tokens, columns = (size + -size % 16 for size in (rows, tokens, columns))
    dense, x = (
        sparse.draw_2_4(rows, columns, dtype, d.device),
        sparse.draw(tokens, columns, dtype=dtype, device=d.device),
    )
    return dense, sparsetile.compress_2_4(dense), x


def sparse_linear(d):
    dense, weight, x = _sparse_operands(d)
    options = {"activation": d.pick("activation", tuple(sparse.ACTIVATIONS), KERNELS)}
    if d.flag("bias"):
        options["bias"] = d.lay_out(
            "bias", d.randn(len(dense), dtype=d.pick("bias dtype", (sparse.F16, torch.float32)))
        )
    if d.flag("scales", KERNELS):
        unit = 0.005 if x.dtype == sparse.INT8 else 0.5
        for name, count in (("x_scale", len(x)), ("weight_scale", len(dense))):
            options[name] = d.lay_out(name, unit * d.randn(count).abs())
    outputs = (sparse.BF16, torch.float32) + (sparse.F16,) * (x.dtype != sparse.INT8)  # int8 sums overflow fp16.
    out_dtype = d.pick("out_dtype", outputs, KERNELS)
    poison_free_memory(d.device)
    out = sparsetile.sparse_linear(
        d.lay_out("x", x), weight, out_dtype=out_dtype, fast_accum=d.flag("fast", KERNELS), **options
    )
    assert out.dtype == out_dtype and out.is_contiguous()
    sparse.assert_matches(out, sparse.linear(x, dense, **options), sparse.summing_error(x.dtype))


def sparse_matmul(d):
    dense, weight, x = _sparse_operands(d)
    b = d.lay_out("b", x).T if d.flag("column-major") else d.lay_out("b", x.T)
    dtype = {sparse.INT8: torch.int32, sparse.FP8: sparse.BF16}.get(x.dtype, x.dtype)
    c = (8 * d.randn(len(dense), len(x))).to(dtype)
    alpha, beta = d.pick("alpha", (1, -2)), d.pick("beta", (0, 3), KERNELS)
    expected, target = alpha * sparse.linear(x, dense).T + beta * c.double(), d.pick("out", (None, "c", "its own"))
    c = d.lay_out("c", c, written=target == "c")
    out = d.lay_out("out", c, written=True, unaligned=("transposed", "shifted by one")) if target == "its own" else None
    out = c if target == "c" else out
    poison_free_memory(d.device)
    result = sparsetile.sparse_matmul(weight, b, c=c, alpha=alpha, beta=beta, out=out, out_dtype=dtype)
    sparse.assert_matches(result if out is None else out, expected, sparse.summing_error(x.dtype))

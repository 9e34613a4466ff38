import inspect

import numpy as np
import pytest
import torch

from sparsetile.compat import flash_attn
from sparsetile.compat.flash_attn import flash_attn_interface
from tests.compat import references as ref

TAIL = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}


def call(stacking, q, k, v, packing, *tail):
    """The function for this stacking, with `packing` or without."""
    name = f"flash_attn{'_varlen' if packing else ''}{stacking and f'_{stacking}packed'}_func"
    tensors = {"": (q, k, v), "kv": (q, torch.stack((k, v), -3))}.get(stacking) or (torch.stack((q, k, v), -3),)
    return getattr(flash_attn, name)(*tensors, *(packing[::2] if stacking == "qkv" else packing), *tail)


def check(device, stacking, packed, lengths, dim, p=0.0, causal=False, window=(-1, -1), softcap=0.0, alibi=False):
    lengths = lengths[0], lengths[1], lengths[1]
    batch, heads = len(lengths[0]), (2, 2, 2) if stacking == "qkv" else (4, 2, 2)
    shapes = [(sum(n),) if packed else (batch, n[0]) for n in lengths]
    qkv = [ref.random(*shape, h, dim, device=device) for shape, h in zip(shapes, heads, strict=True)]
    packing = (*(ref.starts(n, device) for n in lengths[:2]), *map(max, lengths[:2])) if packed else ()
    slopes = torch.rand(batch, heads[0], device=device) * 0.3 if alibi else None
    out, lse, s_dmask = call(stacking, *qkv, packing, p, None, causal, window, softcap, slopes, False, True)

    def pad(*tensors):
        return list(map(ref.padded, tensors, lengths)) if packed else tensors

    ahead, seen = ref.distances(*lengths[:2], device)
    left, right = int(window[0]), 0 if causal else int(window[1])
    seen = (seen & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))).expand(-1, heads[0], -1, -1)
    options = {"softcap": softcap, "bias": -slopes[..., None, None] * ahead.abs() if alibi else None}
    scores = ref.scores_of(*pad(*(x.detach().double() for x in qkv[:2])), seen, **options)
    rows = torch.cat([scores[b, :, :n] for b, n in enumerate(lengths[0])], 1) if packed else scores
    ref.check_lse(lse, rows)
    assert s_dmask.dtype == out.dtype and (s_dmask.numel() > 0) == (p > 0)
    kept = ref.kept_by(s_dmask, scores, p) if p else None
    ref.check_like_the_originals(pad(out)[0], qkv, lambda *x: ref.reference(*pad(*x), seen, kept, p, **options))


@pytest.mark.parametrize("stacking", ["", "kv", "qkv"])
@pytest.mark.parametrize("packed", [False, True])
def test_each_function_with_dropout(device, stacking, packed):
    lengths_q, lengths_k = ((113, 99), (203, 60)) if packed else ((113, 113), (203, 203))
    check(device, stacking, packed, (lengths_q, lengths_q if stacking == "qkv" else lengths_k), 59, 0.17, causal=True)


@pytest.mark.parametrize("packed", [False, True])
def test_window_as_a_tensor_with_alibi_and_softcap(device, packed):
    window = torch.tensor([40, 7])
    check(device, "", packed, ((203, 203), (113, 113)), 111, 0.17, window=window, softcap=5.0, alibi=True)


def test_more_queries_than_keys(device):
    check(device, "", False, ((1024,), (1023,)), 64, causal=True, window=(300, 9))


def test_asking_for_probabilities_changes_no_result(device):
    q, outs = ref.random(1, 70, 2, 59, device=device), []
    for probs in (False, True):
        torch.manual_seed(1)
        outs.append(flash_attn.flash_attn_func(q, q, q, 0.17, causal=True, return_attn_probs=probs))
    assert torch.equal(outs[0], outs[1][0])


def test_numbers_may_be_tensors_or_numpy(device):
    q, starts = ref.random(70, 2, 64, device=device), ref.starts((30, 40), device)
    loose = flash_attn.flash_attn_varlen_func(
        q, q, q, starts, starts, starts.diff().max(), np.int32(40), 0, torch.tensor(0.25), 1, [np.int64(5), -1]
    )
    assert torch.equal(
        loose, flash_attn.flash_attn_varlen_func(q, q, q, starts, starts, 40, 40, 0.0, 0.25, True, (5, 0))
    )
    seen = torch.ones(30, 30, dtype=torch.bool, device=device).tril().triu(-5)
    ref.check_like_the_originals(
        loose[None, :30], [q[None, :30]], lambda x: ref.reference(x, x, x, seen, scale=0.25), backward=False
    )


def test_names_and_signatures():
    assert len(flash_attn.__all__) == 7 and flash_attn.__version__.startswith("2.")
    assert flash_attn_interface.USE_TRITON_ROCM is False
    assert flash_attn_interface._get_block_size_n("cuda", 64, True, True) == 2**30
    for name in flash_attn.__all__:
        function = getattr(flash_attn, name)
        assert function is getattr(flash_attn_interface, name)
        defaults = [(n, p.default) for n, p in inspect.signature(function).parameters.items() if p.default != p.empty]
        extra = [("block_table", None)] if name == "flash_attn_varlen_func" else []
        assert name == "flash_attn_with_kvcache" or defaults == [*TAIL.items(), *extra]


def test_bad_arguments():
    q = torch.zeros(1, 4, 2, 8)
    with pytest.raises(ValueError, match=r"qkv must have shape \(batch, length, 3, heads, head_dim\)"):
        flash_attn.flash_attn_qkvpacked_func(torch.zeros(1, 4, 2, 2, 8))
    with pytest.raises(TypeError, match="kv must be a tensor"):
        flash_attn.flash_attn_kvpacked_func(q, (q, q))
    with pytest.raises(TypeError, match="window_size must be a pair"):
        flash_attn.flash_attn_func(q, q, q, window_size=4)
    with pytest.raises(ValueError, match="window_size must be a pair"):
        flash_attn.flash_attn_func(q, q, q, window_size=(1, 2, 3))


def test_compiles_whole(device):
    def attend(qkv):
        return flash_attn.flash_attn_qkvpacked_func(qkv, causal=True, window_size=(30, 0), return_attn_probs=True)[:2]

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (70, 131):
        qkv = ref.random(2, length, 3, 4, 64, device=device)
        runs = [function(qkv) for function in (compiled, attend)]
        torch.testing.assert_close(*[(*run, *torch.autograd.grad(run[0].sum(), qkv)) for run in runs])


def test_a_negative_softcap_is_off(device):
    q = ref.random(1, 9, 2, 16, device=device)
    assert torch.equal(flash_attn.flash_attn_func(q, q, q, softcap=-1.0), flash_attn.flash_attn_func(q, q, q))

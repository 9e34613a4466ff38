"""A real engine's batches go through the back end's own code, in CUDA graphs on a GPU. vLLM is not imported."""

import itertools

import pytest
import torch

import sparsetile
from sparsetile.integrations.vllm import batch
from sparsetile.integrations.vllm.layer import HEADROOM
from sparsetile.integrations.vllm.settings import Settings
from tests.integrations.vllm.replay import DIM, HEADS, KV_HEADS, PAGE, WINDOW, Runner, recorded

FP8 = torch.float8_e4m3fn
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FEW_BLOCKS = {"top_k": 4, "share": 0, "local_tokens": 16}
CASES = {
    "plain": {},
    "tokens first": {"heads_first": False},
    "fp8": {"fp8": True},
    "fp8 without rotation": {"settings": {"rotate_keys": False}, "fp8": True},
    "window, sinks and softcap": {
        "sliding_window": WINDOW,
        "logits_soft_cap": 2.0,
        "sinks": torch.linspace(-1, 4, HEADS),
    },
    "window in fp8": {"sliding_window": WINDOW, "fp8": True, "heads_first": False},
    "alibi": {"alibi_slopes": [2.0**-head for head in range(1, HEADS + 1)]},
    "int8": {"settings": {"precision": "int8"}},
    "int8 over fp8": {"settings": {"precision": "int8"}, "fp8": True},
    "sparse decoding": {"settings": {"sparse_decoding": FEW_BLOCKS}},
    "sparse decoding in fp8": {"settings": {"sparse_decoding": FEW_BLOCKS}, "fp8": True},
    "every block in prefill": {"settings": {"sparse_prefill": {"top_p": 1, "min_tokens": 200}}, "fp8": True},
}


def stored(values, scale, fp8):
    """What the cache holds, and the real values that it stands for."""
    if not fp8:
        return values, values.double()
    scale = scale.cpu().reshape(-1, 1)
    rounded = (values.float() / scale).to(FP8)
    return rounded, rounded.double() * scale


def formula(q, k, v, keep, sliding_window=None, logits_soft_cap=None, sinks=None, alibi_slopes=None):
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * DIM**-0.5
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if logits_soft_cap:
        scores = logits_soft_cap * (scores / logits_soft_cap).tanh()
    if alibi_slopes:
        scores -= torch.tensor(alibi_slopes)[:, None, None] * behind
    scores.masked_fill_((behind < 0) | (behind >= (sliding_window or len(k))) | ~keep, -torch.inf)
    sink = torch.full((HEADS,), -torch.inf) if sinks is None else sinks.cpu()
    weights = torch.cat((scores, sink.double()[:, None, None].expand(-1, len(q), 1)), 2).softmax(2)
    return torch.einsum("hij,jhd->ihd", weights[..., :-1], v)


def chosen_keys(q, k, device):
    """Bool `(H, 1, keys)`: what this step keeps when it is alone, with summaries that are made afresh."""
    cache, length = k[None].to(device), torch.tensor([len(k)], device=device)
    mask = sparsetile.select_decoding_blocks(
        q[None].to(device), cache, sparsetile.summarize_keys(cache), length, **FEW_BLOCKS
    )
    return mask.to_dense()[0].cpu().repeat_interleave(HEADS // KV_HEADS, 0).repeat_interleave(64, 2)[..., : len(k)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_each_request_gets_the_formulas_result(name, place, monkeypatch):
    monkeypatch.setattr(batch, "LONG_CHUNK", 100)
    options = {key: x.to(place) if isinstance(x, torch.Tensor) else x for key, x in CASES[name].items()}
    settings = Settings.read({"sparsetile": options.pop("settings", {})})
    fp8, heads_first = options.pop("fp8", False), options.pop("heads_first", True)
    runner = Runner(settings, place, torch.bfloat16, fp8, heads_first, **options)
    slots_in_all = len(runner.cache) * PAGE
    held = torch.zeros(slots_in_all, KV_HEADS, DIM)
    keys, values, skipped = held.double(), held.double(), False
    for step in recorded()["window" if "sliding_window" in options else "full"]:
        slots = torch.tensor(step["slots"])
        q, k, v = (torch.randn(len(slots), heads, DIM).bfloat16() for heads in (HEADS, KV_HEADS, KV_HEADS))
        with sparsetile.trace() as calls:
            out = runner.run(step, q, k, v).cpu()
        assert place == "cpu" or all(call.backend != "torch" for call in calls)
        k_scale = runner.layer._k_scale
        if fp8 and settings.rotate_keys:
            k_scale = k_scale * HEADROOM
            q, k = ((x.to(place) @ sparsetile.key_rotation(DIM).to(place, x.dtype)).cpu() for x in (q, k))
        rounded, keys[slots] = stored(k, k_scale, fp8)
        held[slots], values[slots] = rounded.float(), stored(v, runner.layer._v_scale, fp8)[1]
        for (first, end), length, pages in zip(
            itertools.pairwise(step["starts"]), step["lengths"], step["table"], strict=True
        ):
            own = (torch.tensor(pages)[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length]
            decodes, keep = end - first == 1, torch.tensor(True)
            if decodes and settings.sparse_decoding:
                keep = chosen_keys(q[first:end], held[own].to(rounded.dtype), place)
                skipped |= not keep.all()
            want = formula(q[first:end], keys[own], values[own], keep, **options)
            error = ((out[first:end] - want).norm(dim=(1, 2)) / want.norm(dim=(1, 2))).max()
            assert 0.01 < error < 0.08 if settings.precision and end - first >= 100 else error < 0.01
    assert skipped == bool(settings.sparse_decoding)
    assert len(runner.graphs) == (0 if place == "cpu" else 2 if settings.exact else 1)


def test_the_recording_has_mixed_batches_shared_pages_and_freed_pages():
    full, window = recorded().values()
    counts = [torch.tensor(step["starts"]).diff() for step in full]
    assert any(count.min() == 1 < count.max() for count in counts) and any(count.max() == 1 for count in counts)
    assert any(len({pages[0] for pages in step["table"]}) < len(step["table"]) for step in full)
    assert any(0 in pages for step in window for pages in step["table"])


@pytest.mark.parametrize("keys", ["offsets in all channels", "one column of the rotation"])
def test_rotated_keys_fit_a_scale_that_was_calibrated_without_rotation(keys):
    signs = torch.randn(KV_HEADS, DIM).sign() if "offsets" in keys else sparsetile.key_rotation(DIM)[:, 3].sign()
    step = {"starts": [0, 64], "lengths": [64], "table": [[1, 2, 3, 4]], "slots": list(range(PAGE, PAGE + 64))}
    q, k, v = (torch.randn(64, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    k = signs * torch.randn(64, 1, 1).sign() + k / 10
    runner = Runner(Settings(), "cpu", torch.float32, fp8=True)
    runner.layer._k_scale = k.abs().amax((0, 2)) / 448
    want = formula(q, k.double(), v.double(), torch.tensor(True))
    assert (runner.run(step, q, k, v) - want).norm() / want.norm() < 0.05

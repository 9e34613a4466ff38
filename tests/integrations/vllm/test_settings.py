from types import SimpleNamespace

import pytest
import torch

import sparsetile
from sparsetile.integrations.vllm.batch import Kind, plan_batch
from sparsetile.integrations.vllm.layer import LayerAttention
from sparsetile.integrations.vllm.settings import Settings
from tests.integrations.vllm.replay import DIM, HEADS, KV_HEADS, Runner, recorded


def read(**given):
    return Settings.read({"sparsetile": given})


def common(counts, lengths, causal=True):
    starts, lengths = torch.tensor([0, *counts]).cumsum(0), torch.tensor(lengths)
    return SimpleNamespace(
        causal=causal,
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        block_table_tensor=torch.zeros(len(counts), 1024),
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
    )


def test_the_default_is_exact():
    assert Settings.read({"another": 1}).exact and read(sparse_decoding=None, sparse_prefill=False).exact
    assert not any(read(**{name: on}).exact for name in ("sparse_prefill", "sparse_decoding") for on in (True, {}))
    assert str(read(sparse_prefill=True, sparse_decoding=True)) == "sparse_prefill, sparse_decoding"


def test_only_long_chunks_run_in_8_bits_and_each_alone(monkeypatch):
    monkeypatch.setattr("sparsetile.integrations.vllm.batch.LONG_CHUNK", 512)
    runs = plan_batch(common([1, 512, 600, 511, 20], [900, 512, 1000, 600, 20]), read(precision="int8"), 16).runs
    assert [(len(run.lengths), run.precision) for run in runs] == [(1, None), (1, "int8"), (1, "int8"), (2, None)]


def test_top_p_has_its_default_unless_top_k_is_given():
    assert read(sparse_prefill=True).sparse_prefill.selection == {"block_size": 128, "top_p": 0.98}
    assert read(sparse_prefill={"top_k": 4}).sparse_prefill.selection == {"block_size": 128, "top_k": 4}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (True, "sparsetile takes a JSON object"),
        ({"precision": "int4"}, "precision takes only"),
        ({"rotate_keys": "yes"}, "rotate_keys takes true or false"),
        ({"sparse_prefill": 0.9}, "sparse_prefill takes a JSON object"),
        ({"sparse_prefill": {"topp": 0.9}}, "sparse_prefill has no setting topp"),
        ({"sparse_prefill": {"top_p": 2}}, "top_p"),
        ({"sparse_prefill": {"top_p": [0.9]}}, "top_p"),
        ({"sparse_prefill": {"method": "streaming"}}, "method"),
        ({"sparse_prefill": {"block_size": 100}}, "block_size"),
        ({"sparse_prefill": {"min_tokens": -1}}, "min_tokens"),
        ({"sparse_decoding": {"share": 2}}, "share"),
        ({"sparse_decoding": {"block_size": 32}}, "block_size"),
    ],
)
def test_a_bad_setting_is_refused_by_name(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Settings.read({"sparsetile": given})


def test_each_request_is_treated_by_its_own_lengths():
    batch = common([3, 1, 40, 200, 300, 9], [5000, 70, 1023, 1024, 3000, 9])
    runs = plan_batch(batch, read(sparse_prefill=True), page_size=16, step=4).runs
    assert [(run.kind, run.tokens, run.starts.tolist(), run.longest, run.table.shape) for run in runs] == [
        (Kind.STEP, slice(0, 4), [0, 3, 4], 4, (2, 1024)),
        (Kind.CHUNK, slice(4, 44), [0, 40], 40, (1, 64)),
        (Kind.SPARSE_CHUNK, slice(44, 544), [0, 200, 500], 300, (2, 256)),
        (Kind.CHUNK, slice(544, 553), [0, 9], 9, (1, 1)),
    ]
    (whole,) = plan_batch(batch, Settings(), page_size=16).runs
    assert whole.starts is batch.query_start_loc and whole.table is batch.block_table_tensor


def test_a_batch_that_is_not_causal_is_refused():
    with pytest.raises(ValueError, match="only causal"):
        plan_batch(common([4], [4], causal=False), Settings(), 16)


def test_profiling_needs_no_cache_and_no_batch():
    attention, x, nothing = LayerAttention(Settings(), 1.0), torch.ones(4, 2, 8), torch.tensor([])
    attention.do_kv_cache_update(None, x, x, nothing, torch.arange(4))
    assert not attention.forward(None, x, x, x, nothing, None, x.clone()).any()


def test_a_sparse_chunk_keeps_each_querys_latest_tokens(calls_run):
    size, local = 32, 50
    settings = read(sparse_prefill={"top_k": 1, "block_size": size, "local_tokens": local, "min_tokens": 200})
    runner = Runner(settings, "cpu", torch.float32)
    for step in recorded()["full"]:
        runner.run(step, *(torch.randn(len(step["slots"]), heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)))
    sparse = [call for _, call in calls_run if getattr(call, "masked", False)]
    assert len(sparse) >= 2
    call = sparse[-1]  # Later steps have overwritten its lengths, so the recording gives them again.
    step = [step for step in recorded()["full"] if len(step["slots"]) > len(step["lengths"])][-1]
    length, count = step["lengths"][-1], step["starts"][-1] - step["starts"][-2]
    keep = sparsetile.BlockMask.of(call.mask).to_dense()[-1]
    for query, position in enumerate(range(length - count, length)):
        row = keep[:, query // size]
        assert row[:, (position - local + 1) // size : position // size + 1].all() and row.sum(1).max() <= 5

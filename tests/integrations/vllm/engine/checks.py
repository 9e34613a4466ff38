"""A real engine gives transformers' tokens on our back end. run.py starts these tests, and `make test` does not."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig

import sparsetile
from sparsetile.integrations.vllm import backend, batch
from tests.integrations.vllm import replay
from tests.integrations.vllm.engine import models
from tests.integrations.vllm.engine.serving import engine, generate

PROMPTS, LONG_PROMPTS = models.prompts(), models.prompts((5, 150, 600))
LONG = {"max_model_len": 1024, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 1 << 22}
CONNECTOR = {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}}


@pytest.fixture
def calls(monkeypatch):
    """Of each call of attention: its keywords, the cache's dtype, and each request's count of queries."""
    found, attend = [], sparsetile.attention_with_cache

    def recording(q, k_cache, *others, **options):
        found.append(options | {"dtype": k_cache.dtype, "counts": options["cu_seqlens_q"].diff().tolist()})
        return attend(q, k_cache, *others, **options)

    monkeypatch.setattr(sparsetile, "attention_with_cache", recording)
    return found


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("plain", []), ("softcap", ["softcap", "window"]), ("sinks", ["sink_logits"]), ("alibi", ["alibi_slopes"])],
)
def test_chunks_steps_and_shared_prefixes_give_transformers_tokens(tmp_path, calls, name, keywords):
    want = models.continuations(models.build(name, tmp_path), PROMPTS)
    assert len({token for tokens in want for token in tokens}) > models.NEW_TOKENS
    with engine(tmp_path) as llm:
        assert generate(llm, PROMPTS)[0] == want
        assert generate(llm, PROMPTS) == (want, [0, 32, 80, 64])
    assert all(any(call[keyword] is not None for call in calls) for keyword in keywords)
    assert any(min(call["counts"]) == 1 < max(call["counts"]) for call in calls)


def test_tensor_parallelism_divides_heads_and_their_sinks(tmp_path):
    want = models.continuations(models.build("sinks", tmp_path), PROMPTS)
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        assert generate(llm, PROMPTS)[0] == want


def test_the_recorded_batches_are_the_engines(tmp_path, monkeypatch):
    found, build = {}, backend.SparsetileBuilder.build

    def recording(self, common_prefix_len, common_attn_metadata, **others):
        kind = "full" if "layers.0." in self.layer_names[0] else "window"
        found.setdefault(kind, []).append(replay.record(common_attn_metadata))
        return build(self, common_prefix_len, common_attn_metadata, **others)

    monkeypatch.setattr(backend.SparsetileBuilder, "build", recording)
    models.build("sinks", tmp_path)
    with engine(tmp_path, **LONG) as llm:
        generate(llm, [*LONG_PROMPTS[:3], LONG_PROMPTS[2] + LONG_PROMPTS[1]])
    (tmp_path / "batches.json").write_text(json.dumps(found, separators=(",", ":")).replace("},", "},\n") + "\n")
    assert found == replay.recorded(), f"if vLLM has changed, copy {tmp_path / 'batches.json'} to {replay.FILE}"


@pytest.mark.parametrize("setting", ["sparse_prefill", "sparse_decoding"])
def test_sparse_settings_are_exact_with_every_block_and_else_ignore_the_batch(tmp_path, calls, setting):
    everything, few = {
        "sparse_prefill": ({"top_p": 1, "min_tokens": 200}, {"top_k": 3, "block_size": 32, "min_tokens": 200}),
        "sparse_decoding": ({"share": 1}, {"top_k": 4, "share": 0, "local_tokens": 16}),
    }[setting]
    want = models.continuations(models.build("sinks", tmp_path), LONG_PROMPTS)
    with engine(tmp_path, **LONG, additional_config={"sparsetile": {setting: everything}}) as llm:
        assert generate(llm, LONG_PROMPTS)[0] == want
    assert {call["window"] for call in calls if call["block_mask"]} == {None}

    whole = LONG | {"max_num_batched_tokens": 2048, "enable_prefix_caching": False}  # Chunks would move the blocks.
    with engine(tmp_path, **whole, additional_config={"sparsetile": {setting: few}}) as llm:
        together = generate(llm, LONG_PROMPTS)[0]
        assert together == [generate(llm, [prompt])[0][0] for prompt in LONG_PROMPTS]
    assert together[:2] == want[:2] and together[2] != want[2]


@pytest.fixture(scope="module")
def smol():
    """The options of an engine, two prompts, and transformers' tokens."""
    folder = os.environ["SMOL_FOLDER"]
    story = "The lighthouse keeper wrote down every ship that passed. Her name was Miriam, and her dog was Pilot. "
    texts = ["Counting to twenty: one, two, three, four,", 3 * story + "The lighthouse keeper wrote"]
    prompts = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return {"folder": folder, "kv_cache_memory_bytes": 1 << 25}, prompts, models.continuations(model, prompts)


def test_smollm2_gives_transformers_tokens(smol, calls):
    options, prompts, want = smol
    with engine(**options) as llm:
        assert generate(llm, prompts)[0] == want
    assert calls


def test_smollm2_keeps_its_tokens_in_8_bits(smol, calls, monkeypatch):
    monkeypatch.setattr(batch, "LONG_CHUNK", 16)
    options, prompts, want = smol
    cache = {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["10"]}
    settings = {"sparsetile": {"sparse_decoding": True, "precision": "int8"}}
    with engine(**options, **cache, dtype="bfloat16", additional_config=settings) as llm:
        assert generate(llm, prompts)[0] == want
    assert [layer for layer, call in enumerate(calls[-30:]) if call["dtype"] != torch.float8_e4m3fn] == [10]
    assert {(call["max_seqlen_q"] >= 16, call["precision"]) for call in calls} == {(True, "int8"), (False, None)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"block_size": 8}, "block_size not supported"),
        ({"hf_overrides": {"head_dim": 1024}}, "head_size not supported"),
        ({"hf_overrides": {"is_causal": False}, "runner": "pooling", "max_model_len": 32}, "type encoder_only not"),
        ({"additional_config": {"sparsetile": {"sparse": True}}}, "sparsetile has no setting sparse"),
        (
            CONNECTOR | {"additional_config": {"sparsetile": {"sparse_decoding": True}}},
            "sparse_decoding with a KV conn",
        ),
        (CONNECTOR | {"kv_cache_dtype": "fp8"}, "rotate_keys with a KV connector"),
    ],
)
def test_what_cannot_run_is_refused_at_start_up(tmp_path, options, words):
    models.build("plain", tmp_path)
    with pytest.raises(ValueError, match=words), engine(tmp_path, **options):
        pass


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"use_mla": True}, "MLA"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_sparse": True}, "sparse"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"device_capability": DeviceCapability(7, 5)}, "compute capability"),
    ],
)
def test_vllms_validation_names_what_a_tiny_model_cannot_show(asked, words):
    usual = AttentionSelectorConfig(128, torch.bfloat16, "fp8", 16, use_per_head_quant_scales=True)._asdict()
    (reason,) = backend.SparsetileBackend.validate_configuration(
        **usual | {"device_capability": DeviceCapability(8, 0)} | asked
    )
    assert words in reason


def test_a_shared_cache_is_read_with_its_writers_scales():
    config, cache = VllmConfig(), torch.zeros(1, 2, 16, 64, dtype=torch.uint8)
    first, second = (
        SimpleNamespace(head_size=32, head_size_v=32, _k_scale=torch.tensor(scale), _v_scale=torch.tensor(scale))
        for scale in (0.02, 1.0)
    )
    config.compilation_config.static_forward_context["first"] = first
    with set_current_vllm_config(config):
        writer, reader = (
            backend.SparsetileImpl(2, 32, 0.2, kv_cache_dtype="fp8", kv_sharing_target_layer_name=name)
            for name in (None, "first")
        )
    (q, k, v), ends = torch.randn(3, 16, 2, 32), torch.tensor([0, 16], dtype=torch.int32)
    step = batch.Batch([batch.Run(batch.Kind.ANY, slice(16), ends, 16, ends[1:], ends[None, :1])])
    writer.do_kv_cache_update(first, k, v, cache, torch.arange(16))
    want = writer.forward(first, q, k, v, cache, step, torch.empty_like(q))
    assert torch.equal(reader.forward(second, q, None, None, cache, step, torch.empty_like(q)), want)


def test_an_option_of_a_layer_is_never_ignored():
    with pytest.raises(ValueError, match="SPARSETILE does not support chunk_lookback"):
        backend.SparsetileImpl(4, 32, 1.0, chunk_lookback=2)

"""Starts an engine in this process, and stops it."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

from tests.integrations.vllm.engine.models import NEW_TOKENS

SMALL = {
    "attention_backend": "SPARSETILE",
    "block_size": 16,
    "compilation_config": {"custom_ops": ["none"]},
    "dtype": "float32",
    "enforce_eager": True,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 1 << 21,
    "max_model_len": 256,
    "max_num_batched_tokens": 32,  # Prompts run in chunks, beside other requests' steps.
    "max_num_seqs": 4,
    "skip_tokenizer_init": True,
}


@contextmanager
def engine(folder, **options):
    # vLLM would import itself again to inspect a model, and spend most of a tiny engine's life collecting garbage.
    with (
        patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        patch("gc.collect"),
        ExitStack() as end,
    ):
        end.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(folder), **SMALL | options)
        end.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def generate(llm, prompts):
    """Each prompt's new tokens, and how many of its own tokens the engine found in its cache."""
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results], [result.num_cached_tokens for result in results]

"""Times the prefill of randomly initialised layers of Llama-3-8B's shape: on cuDNN's SDPA, exact, and sparse.

The times cover whole layers, with the selection of blocks and the writing of the cache. Without a GPU the script runs
narrow layers on a short prompt, which shows that it works and says nothing of speed.

    python examples/prefill_speed.py
"""

import argparse
import copy
import sys
from functools import partial

import torch
from evaluation import DEVICE, positive
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel, LlamaConfig, PreTrainedModel

import sparsetile
from sparsetile.bench.model.contenders import BLOCK, blocks_per_row  # internal: shared with `sparsetile bench model`
from sparsetile.bench.timing import Effort, race  # internal: the benchmarks' timer
from sparsetile.integrations.transformers import register, sparse_prefill

GPU = DEVICE == "cuda"
HEADS, KEY_HEADS, INTERMEDIATE = (32, 8, 14336) if GPU else (2, 1, 256)
HEAD_DIM, VOCABULARY = 128, 1024
BASELINE = SDPBackend.CUDNN_ATTENTION if GPU else SDPBackend.FLASH_ATTENTION
TOLERANCE = 0.05  # of each token's hidden state; bf16's rounding moves it by about 0.01


def make_models(layers: int, tokens: int) -> dict[str, PreTrainedModel]:
    """Three copies of one model, without a head."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HEADS * HEAD_DIM,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        max_position_embeddings=tokens,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
    )
    with torch.device(DEVICE):
        sdpa = AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    register()
    exact = copy.deepcopy(sdpa)
    exact.set_attn_implementation("sparsetile")
    return {"SDPA": sdpa, "exact": exact, "sparse": copy.deepcopy(exact)}


@torch.no_grad()
def prefill(model: PreTrainedModel, ids: Tensor) -> Tensor:
    with sdpa_kernel(BASELINE):
        return model(ids, use_cache=True).last_hidden_state[0]


def check(models: dict[str, PreTrainedModel], ids: Tensor) -> None:
    """Also compiles the kernels. A row of blocks that keeps everything makes the first tokens exact when sparse too."""
    expected = prefill(models["SDPA"], ids).float()
    for name, tokens in (("exact", len(expected)), ("sparse", BLOCK)):
        result = prefill(models[name], ids)
        error = ((result - expected).norm(dim=1) / expected.norm(dim=1))[:tokens].max().item()
        if not (error <= TOLERANCE and result.isfinite().all()):
            sys.exit(f"The {name} prefill is not finite, or differs from SDPA's by {error:.1%} in some token.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", nargs="+", type=positive, default=[32768, 131072] if GPU else [2048])
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--density", type=float, default=0.15, help="the share of the visible blocks to keep")
    parser.add_argument("--method", choices=["antidiagonal", "pooled"], default="antidiagonal")
    parser.add_argument("--repeats", type=positive, default=3)
    arguments = parser.parse_args()
    if min(arguments.tokens) < BLOCK or not 0 < arguments.density <= 1:
        parser.error(f"--tokens must be at least {BLOCK}, and --density above 0 and at most 1")
    torch.manual_seed(0)
    models = make_models(arguments.layers, max(arguments.tokens))
    sample = torch.zeros(1, BLOCK, HEADS, HEAD_DIM, dtype=torch.bfloat16, device=DEVICE)
    with sparsetile.trace() as calls:
        sparsetile.attention(sample, sample, sample, causal=True)
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU, with narrow layers'}: ", end="")
    print(f"SDPA on {BASELINE.name}, sparsetile on its {calls[0].backend} back end")

    print(
        f"{'tokens':>7}{'density':>9}{'SDPA ms':>10}{'exact ms':>10}{'sparse ms':>11}{'speed-up':>10}  (for one layer)"
    )
    for tokens in arguments.tokens:
        ids = torch.randint(VOCABULARY, (1, tokens), device=DEVICE)
        top_k = blocks_per_row(tokens, arguments.density)
        with sparse_prefill(
            models["sparse"], arguments.method, top_k=top_k, local_tokens=1, min_tokens=BLOCK
        ) as report:
            check(models, ids)
            calls = {name: partial(prefill, model, ids) for name, model in models.items()}
            timings = race(calls, ids.device, Effort(repeats=arguments.repeats))
        sdpa, exact, sparse = (timings[name].ms / arguments.layers for name in models)
        print(
            f"{tokens:7}{report.density:9.1%}{sdpa:10.2f}{exact:10.2f}{sparse:11.2f}{sdpa / sparse:10.2f}", flush=True
        )


if __name__ == "__main__":
    main()

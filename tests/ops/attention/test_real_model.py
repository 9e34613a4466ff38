"""Every back end on a trained model's activations, which have outlier channels, sinks and sharply peaked rows."""

import os

import pytest
import torch

from sparsetile import BlockMask
from tests.ops.attention.activations import LAYERS, MODEL, TOKENS, capture
from tests.ops.attention.int8.rounding import attend, check_against_simulation, exactly, relative_error
from tests.ops.attention.oracle import check_attention

HAS_GPU = torch.cuda.is_available()
CPU_TOKENS, INTERPRETED_TOKENS = 700, 300
BLOCK = 128


@pytest.fixture(scope="module")
def activations():
    if file := os.environ.get("SPARSETILE_TEST_ACTIVATIONS"):
        from safetensors.torch import load_file

        return load_file(file)
    pytest.importorskip("transformers", reason="needs transformers, or SPARSETILE_TEST_ACTIVATIONS")
    try:
        return capture(TOKENS if HAS_GPU else CPU_TOKENS)
    except OSError as error:
        pytest.skip(f"SPARSETILE_TEST_ACTIVATIONS is not set, and {MODEL} did not load: {str(error).splitlines()[0]}")


def heaviest_blocks(q, k):
    """As a sparse prefill would choose for each head: the first block, the diagonal and a third of the others."""
    pooled_q, pooled_k = (torch.stack([part.float().mean(0) for part in x[0].split(BLOCK)], 1) for x in (q, k))
    scores = pooled_q @ pooled_k.mT
    blocks = scores.shape[-1]
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(), -torch.inf)
    chosen = BlockMask.from_indices(scores.topk(blocks // 3).indices, key_blocks=blocks, block_size=BLOCK)
    tokens = q.shape[1]
    return chosen | BlockMask.streaming(tokens, tokens, sink_blocks=1, local_blocks=1, device=q.device)


@pytest.mark.parametrize("backend", ["torch", "portable", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "block mask"])
def test_forward_and_backward_match_the_oracle(activations, backend, device, dtype, sparse):
    layers, tokens, key_heads = LAYERS, TOKENS, range(3)
    if device.type == "cpu":
        tokens, key_heads = CPU_TOKENS, [1]
    if device.type == "cpu" and backend == "portable":
        if dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter lacks bf16")
        layers, tokens = LAYERS[-1:], INTERPRETED_TOKENS
    for layer in layers:
        q, k, v = (activations[f"{layer}.{name}"][:, :tokens].to(device, dtype) for name in "qkv")
        assert q.shape == (1, tokens, 9, 64)
        for head in key_heads:  # One group of heads at a time keeps the oracle's score matrices small.
            group = q[:, :, 3 * head : 3 * head + 3], k[:, :, head : head + 1], v[:, :, head : head + 1]
            try:
                check_attention(*group, causal=True, block_mask=heaviest_blocks(*group[:2]) if sparse else None)
            except AssertionError as error:
                error.add_note(f"in layer {layer}, key head {head}")
                raise


@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("portable", "hopper"))], indirect=True
)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "block mask"])
def test_8_bits_are_accurate_and_match_the_simulation(activations, backend, device, sparse):
    tokens = CPU_TOKENS if device.type == "cpu" else TOKENS
    for layer in LAYERS:
        inputs = [activations[f"{layer}.{name}"][:, :tokens].to(device, torch.bfloat16) for name in "qkv"]
        q, k = inputs[0], inputs[1].repeat_interleave(3, 2)
        options = {"causal": True, "block_mask": heaviest_blocks(q, k) if sparse else None}
        (out, lse), (exact, _) = attend(*inputs, **options), exactly(*inputs, **options)
        assert relative_error(out, exact) < 0.045, f"in layer {layer}"
        if backend == "hopper":
            check_against_simulation(out, lse, exact, *inputs, **options)

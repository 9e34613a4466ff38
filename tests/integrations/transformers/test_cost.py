"""Which function a call reaches, what it reads on the host, and that it compiles."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig, StaticCache

import sparsetile
from sparsetile.integrations.transformers import sparse_prefill
from sparsetile.integrations.transformers.attention import attention_forward
from tests.integrations.transformers.models import assert_close, packed, padded, real_tokens, tiny, twins


@pytest.fixture
def reached(monkeypatch):
    """The names of the functions called, with "bias" for a call that has one, which the fastest kernels refuse."""
    names = set()

    def spy(name, function):
        def call(*arguments, **keywords):
            names.add(name if keywords.get("bias") is None else "bias")
            return function(*arguments, **keywords)

        return call

    for name in ("attention", "attention_varlen", "attention_with_cache"):
        monkeypatch.setattr(sparsetile, name, spy(name, getattr(sparsetile, name)))
    return names


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "prompt"), [("none", "attention"), ("left", "attention_varlen")])
def test_generate_needs_no_bias(device, reached, cache, padding, prompt):
    model = twins("gemma2", device)[1]
    model.generate(**padded(padding, 30, device), max_new_tokens=3, cache_implementation=cache, disable_compile=True)
    # A static cache that is allocated before the prompt arrives sends that to the packed function too.
    assert {prompt, "attention_with_cache"} <= reached <= {prompt, "attention_with_cache", "attention_varlen"}


def test_training_needs_no_bias(device, reached):
    model = twins("gemma2", device)[1].train()
    for inputs in (padded("right", 30, device), padded("both", 30, device), packed([[20, 10]], device)):
        model(**inputs)
    assert reached == {"attention_varlen"}


class Reads(TorchDispatchMode):
    """Counts what would wait for a GPU. Our operators are opaque to it, and have their own tests."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("method", [None, "antidiagonal", "streaming"])
@pytest.mark.parametrize(("padding", "expected"), [("no mask", 0), ("left", 1)])
@torch.no_grad()
def test_only_a_padding_mask_is_read_and_only_once(device, monkeypatch, method, padding, expected):
    model = twins("llama", device)[1]
    if method:
        sparse_prefill(model, method, min_tokens=20)
    inputs, cache = padded(padding, 30, device), StaticCache(model.config, max_cache_len=64)
    reads, tolist = Reads(), torch.Tensor.tolist

    def counting(tensor):
        reads.count += bool(torch._C._len_torch_dispatch_stack())  # An operator runs with the mode taken off.
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counting)
    with reads:
        for _ in range(2):  # The second finds the cache's length on the device.
            model(**inputs, past_key_values=cache)
    assert reads.count == 2 * expected


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [None, {}, {"top_p": [0.9] * 4}, {"method": "streaming"}], ids=str)
@torch.no_grad()
def test_an_unpadded_prompt_never_waits_for_the_gpu(device, setting):
    model, inputs = twins("llama", device, dtype=torch.bfloat16)[1], padded("no mask", 1500, device)
    results = []
    for mode in ("default", "error"):  # The first pass compiles the kernels. Each is the first of its setting.
        if setting is not None:
            sparse_prefill(model, **setting)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            results.append(model(**inputs).logits)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(*results)


@torch.no_grad()
def test_a_compiled_prefill_keeps_none_of_its_tensors(device):
    """On a GPU, `generate` runs the chunks of a prompt as CUDA graphs, whose next run overwrites their results."""
    model, q = tiny("llama", device, num_hidden_layers=1), torch.randn(1, 4, 100, 16, device=device)
    prefill = sparse_prefill(model, top_k=2, local_tokens=1, block_size=16, min_tokens=20)
    arguments = model.model.layers[0].self_attn, q, q, q
    result = torch.compile(attention_forward, fullgraph=True, backend="eager")(*arguments)
    assert prefill.density is None
    assert_close(result, attention_forward(*arguments))
    assert prefill.density == 13 / 28


@pytest.mark.parametrize("case", ["left", "packed"])
def test_training_compiles_as_one_graph(device, case):
    torch._dynamo.reset()
    eager, ours = twins("llama", device, num_hidden_layers=1)
    inputs = packed([[20, 10], [1, 29]], device) if case == "packed" else padded(case, 30, device)
    results = []
    for model in (torch.compile(ours, fullgraph=True, backend="eager"), eager):
        logits = model(**inputs).logits[real_tokens(inputs)]
        results.append((logits, torch.autograd.grad(logits.mean(0).sum(), list(model.parameters()))))
    assert_close(*results)


def test_static_decoding_compiles_once(device):
    torch._dynamo.reset()
    eager, ours = twins("llama", device, num_hidden_layers=1)
    # A GPU gets what `generate` uses by default there: Inductor, with CUDA graphs.
    config = CompileConfig(fullgraph=True, **({} if device.type == "cuda" else {"backend": "eager", "mode": None}))
    config._compile_all_devices = True
    inputs = {**padded("left", 20, device), "max_new_tokens": 6, "do_sample": False}
    torch._dynamo.utils.counters.clear()
    result = ours.generate(**inputs, cache_implementation="static", compile_config=config)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert torch.equal(result, eager.generate(**inputs))

"""Which function a call reaches, what it reads on the host, and that it compiles."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import CompileConfig, StaticCache
from transformers.masking_utils import create_causal_mask

import sparsetile
from sparsetile.integrations.transformers import sparse_prefill
from sparsetile.integrations.transformers.attention import attention_forward
from tests.integrations.transformers.models import assert_close, multimodal, packed, padded, real_tokens, tiny, twins


@pytest.fixture
def reached(monkeypatch):
    """The names of the functions called, with "bias" for a call that has one, which costs more than a mask."""
    names = set()

    def spy(name, function):
        def call(*arguments, **keywords):
            names.add(name if keywords.get("bias") is None else "bias")
            return function(*arguments, **keywords)

        return call

    for name in ("attention", "attention_varlen", "attention_with_cache"):
        monkeypatch.setattr(sparsetile, name, spy(name, getattr(sparsetile, name)))
    return names


@pytest.mark.parametrize(
    ("padding", "cache", "needed"),
    [
        ("none", "dynamic", {"attention"}),
        ("left", "dynamic", {"attention", "attention_with_cache"}),
        ("none", "static", {"attention_with_cache"}),
        ("left", "static", {"attention", "attention_with_cache"}),
    ],
)
def test_generate_needs_no_bias(device, reached, padding, cache, needed):
    model = twins("gemma2", device)[1]
    model.generate(**padded(padding, 30, device), max_new_tokens=3, cache_implementation=cache, disable_compile=True)
    assert needed <= reached and "bias" not in reached


def test_text_in_a_multimodal_model_needs_no_bias(device, reached):
    eager, ours = multimodal("gemma3", device, sliding_window=6, layer_types=["sliding_attention", "full_attention"])
    ids = torch.randint(1, 60, (1, 40), device=device)
    assert_close(ours(ids, token_type_ids=torch.zeros_like(ids)).logits, eager(ids).logits)
    assert reached == {"attention"}
    with sparse_prefill(ours, top_k=1, local_tokens=1, block_size=16, min_tokens=20) as prefill:
        assert torch.equal(ours(ids, token_type_ids=torch.zeros_like(ids)).logits, ours(ids).logits)
    assert (prefill.sparse_calls, prefill.exact_reasons) == (2, {"the layer has a sliding window": 2})


def test_training_needs_no_bias(device, reached):
    model = twins("gemma2", device)[1].train()
    for inputs in (padded("right", 30, device), padded("both", 30, device), packed([[20, 10]], device)):
        model(**inputs)
    assert reached == {"attention", "attention_varlen"}


class Operations(TorchFunctionMode):
    """The names of the tensor operations that run, but for those that only describe a tensor."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.names += [] if function.__name__ in ("__get__", "numel", "device") else [function.__name__]
        return function(*arguments, **keywords or {})

    @property
    def reads(self):
        """Those that would wait for a GPU."""
        return [name for name in self.names if name in ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__")]


@pytest.fixture
def stubbed(monkeypatch):
    """Our functions do nothing, so that only the integration's own work is left. They have their own tests."""
    for name in ("attention", "attention_varlen", "attention_with_cache"):
        monkeypatch.setattr(sparsetile, name, lambda q, *_, **__: q)

    def select_all(q, k, block_size, cu_seqlens_q=None, max_seqlen_q=None, max_seqlen_k=None, **_):
        sizes = (len(q), q.shape[1], k.shape[1]) if q.ndim == 4 else (len(cu_seqlens_q) - 1, max_seqlen_q, max_seqlen_k)
        shape = sizes[0], q.shape[-2], -(-sizes[1] // block_size[0]), -(-sizes[2] // block_size[1])
        return sparsetile.BlockMask.from_dense(q.new_ones(shape, dtype=torch.bool), block_size)

    monkeypatch.setattr(sparsetile, "select_blocks", select_all)


@pytest.mark.parametrize("method", [None, "antidiagonal", "streaming"])
@pytest.mark.parametrize(("padding", "expected"), [("no mask", []), ("left", ["cpu"])])
@torch.no_grad()
def test_only_a_padding_mask_is_read_and_only_once(device, request, method, padding, expected):
    model = twins("llama", device)[1]
    if method:
        sparse_prefill(model, method, min_tokens=20)
    request.getfixturevalue("stubbed")
    inputs = padded(padding, 30, device)
    with Operations() as operations:
        model(**inputs)
    assert operations.reads == expected


@torch.no_grad()
def test_a_static_caches_length_is_not_read(device, stubbed):
    model = twins("llama", device)[1]
    ids, cache = padded("no mask", 30, device)["input_ids"], StaticCache(model.config, max_cache_len=64)
    with Operations() as operations:
        for piece in (ids, ids, ids[:, :1]):
            model(piece, past_key_values=cache)
    assert operations.reads == []


@pytest.mark.parametrize("sparse", [False, True])
@torch.no_grad()
def test_an_unpadded_decoding_step_launches_nothing_but_attention(device, stubbed, sparse):
    model = twins("llama", device)[1]
    if sparse:
        sparse_prefill(model, "streaming")
    output = model.model(padded("no mask", 30, device)["input_ids"])
    (cache,) = [value for value in output.values() if not torch.is_tensor(value)]
    token, ones = output[0][:, :1], torch.ones(3, 31, dtype=torch.bool, device=device)
    q, k = torch.zeros(3, 4, 1, 16, device=device), torch.zeros(3, 2, 31, 16, device=device)
    for mask, reading in ((None, []), (ones, ["to", "cpu", "numpy"])):  # transformers makes the first of those calls.
        with Operations() as operations:
            attention_forward(
                model.model.layers[0].self_attn, q, k, k, create_causal_mask(model.config, token, mask, cache)
            )
        assert operations.names == [*reading, "transpose", "transpose", "transpose"]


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
def test_a_compiled_model_is_counted_and_obeys_labels_and_removal(device):
    torch._dynamo.reset()
    model, ids = tiny("llama", device, num_hidden_layers=1), padded("no mask", 100, device)["input_ids"]
    compiled, exact = torch.compile(model, fullgraph=True, backend="eager", dynamic=False), model(ids).logits
    with sparse_prefill(compiled, top_k=3, local_tokens=1, block_size=16, min_tokens=20) as prefill:
        expected = model(ids).logits, model(ids, labels=ids).logits
        assert not torch.equal(*expected)
        prefill.reset()
        assert_close((compiled(ids).logits, compiled(ids, labels=ids).logits), expected)
        for _ in range(3):
            compiled(ids[:, :18])
    assert_close(compiled(ids).logits, exact)
    assert (prefill.sparse_calls, prefill.exact_reasons) == (2, {"no sequence has min_tokens keys": 3})
    assert prefill.density == 18 / 28


@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
@pytest.mark.parametrize("case", ["left", "packed"])
def test_training_compiles_as_one_graph(device, kind, case):
    torch._dynamo.reset()
    eager, ours = twins(kind, device, num_hidden_layers=1)
    inputs = packed([[20, 10], [1, 29]], device) if case == "packed" else padded(case, 30, device)
    results = []
    for model in (torch.compile(ours, fullgraph=True, backend="eager"), eager):
        logits = model(**inputs).logits[real_tokens(inputs)]
        results.append((logits, torch.autograd.grad(logits.mean(0).sum(), list(model.parameters()))))
    assert_close(*results)


@pytest.mark.parametrize("padding", ["left", "holes"])
def test_static_decoding_compiles_once(device, padding):
    torch._dynamo.reset()
    eager, ours = twins("llama", device, num_hidden_layers=1)
    # A GPU gets what `generate` uses by default there: Inductor, with CUDA graphs.
    config = CompileConfig(fullgraph=True, **({} if device.type == "cuda" else {"backend": "eager", "mode": None}))
    config._compile_all_devices = True
    inputs = {**padded(padding, 20, device), "max_new_tokens": 6, "do_sample": False}
    prefill = sparse_prefill(ours)
    torch._dynamo.utils.counters.clear()
    result = ours.generate(**inputs, cache_implementation="static", compile_config=config)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch.equal(result, eager.generate(**inputs))
    assert prefill.exact_reasons == {"they have at most 16 new tokens": 5, "no sequence has min_tokens keys": 1}

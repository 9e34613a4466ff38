"""Real architectures in bf16 reach the Hopper kernels in every call of attention, forward and backward."""

import copy

import pytest
import torch
from transformers import AttentionInterface, AutoModel, AutoModelForSeq2SeqLM

import sparsetile
from sparsetile.integrations.transformers.attention import attention_forward
from tests.integrations.transformers.models import VOCABULARY, multimodal, padded, real_tokens, tiny, twins

TOKENS = 150
MILD = {"initializer_range": 0.05}  # Rounding to bf16 must not drown a wrong key.


def gemma3(device):
    layers = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
    model = multimodal("gemma3", device, image_size=24, head_dim=256, **layers, **MILD)[0]
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    inputs = padded("left", TOKENS, device)
    ids = inputs["input_ids"].clamp_(max=VOCABULARY - 2)
    ids[:, 126:130] = VOCABULARY - 1
    image = {"token_type_ids": (ids == VOCABULARY - 1).long(), "pixel_values": torch.randn(3, 3, 24, 24, device=device)}
    return model, inputs | image, 3


def llama4(device):
    model = tiny("llama4_text", device, attention_chunk_size=50, no_rope_layers=[1, 0], head_dim=64, **MILD)
    return model, padded("left", TOKENS, device), 2


def t5(device):
    sizes = {"d_ff": 32, "d_kv": 64, "num_hidden_layers": 1, "num_decoder_layers": 1, "dropout_rate": 0.0}
    model = tiny("t5", device, auto=AutoModelForSeq2SeqLM, decoder_start_token_id=1, **sizes)
    inputs = padded("right", TOKENS, device)
    return model, {**inputs, "decoder_input_ids": inputs["input_ids"][:, :70].flip(0)}, 3


def modernbert(device):
    model = tiny("modernbert", device, auto=AutoModel, local_attention=40, initializer_range=0.1)
    return model, padded("right", TOKENS, device), 2


def deepseek_v3(device):
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128}
    sizes |= {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    return tiny("deepseek_v3", device, **sizes, **MILD), padded("no mask", TOKENS, device), 2


def on(model, implementation, dtype):
    """A model's parts may hold copies of its configuration, which only building it again reaches."""
    built = type(model)._from_config(copy.deepcopy(model.config), attn_implementation=implementation, dtype=dtype)
    built.load_state_dict(model.state_dict())
    return built.to(model.device).eval()


def results(model, inputs):
    """The outputs, and the gradient of every weight."""
    out = model(**inputs)[0].float()
    out = out if "decoder_input_ids" in inputs else out[real_tokens(inputs)]
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
    gradients = torch.autograd.grad(out, list(model.parameters()), direction, materialize_grads=True)
    return {"out": out, **dict(zip(dict(model.named_parameters()), gradients, strict=True))}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("build", [gemma3, llama4, t5, modernbert, deepseek_v3], ids=lambda build: build.__name__)
def test_every_call_runs_on_hopper_and_matches_the_default_attention(build, place):
    if place == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    eager, inputs, layers = build(torch.device(place))
    exact = results(eager.bfloat16().float(), inputs)
    default = results(on(eager, None, torch.bfloat16), inputs)
    with sparsetile.trace() as calls:
        ours = results(on(eager, "sparsetile", torch.bfloat16), inputs)
    attention = [(call.operation, call.backend) for call in calls if call.operation.startswith("attention")]
    backend = "hopper" if place == "cuda" else "torch"
    assert attention == [("attention", backend)] * layers + [("attention_backward", backend)] * layers, calls
    typical = torch.stack([x.norm() for x in exact.values()]).median()
    for name, expected in exact.items():
        error, allowed = ((x[name] - expected).norm() for x in (ours, default))
        assert error <= 2 * allowed + 0.01 * expected.norm() + 1e-3 * typical, name


@pytest.mark.parametrize("padding", ["no mask", "left"])
@pytest.mark.parametrize("kind", ["deepseek_v3", "gemma2"])
@torch.no_grad()
def test_wide_heads_reach_the_kernels_without_padding_or_a_copy(device, monkeypatch, kind, padding):
    model = deepseek_v3(device)[0] if kind == "deepseek_v3" else twins(kind, device, head_dim=256)[1]
    model.set_attn_implementation("sparsetile")
    given, passed = [], []

    def forward(module, *arguments, **keywords):
        given.extend(x.data_ptr() for x in arguments[:3])
        return attention_forward(module, *arguments, **keywords)

    def attention(q, k, v, **_):
        assert (k.shape[3], v.shape[3]) == ((192, 128) if kind == "deepseek_v3" else (256, 256))
        passed.extend(x.data_ptr() for x in (q, k, v))
        return q[..., : v.shape[3]]

    monkeypatch.setitem(AttentionInterface._global_mapping, "sparsetile", forward)
    monkeypatch.setattr(sparsetile, "attention", attention)
    model(**padded(padding, TOKENS, device))
    assert given == passed and len(given) == 6

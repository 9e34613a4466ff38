import pytest
import torch

import sparsetile
from sparsetile.integrations.diffusers import dense_attention
from tests.integrations.diffusers.test_wan import CLOSE, _exact_convolutions, build, run, window  # noqa: F401

GRID = (3, 6, 8)


def precisions(model, inputs):
    with sparsetile.trace() as calls:
        out = run(model, inputs)
    return out, [call.precision for call in calls if call.precision]


def assert_rounded(out, expected):
    assert 1e-4 < (out - expected).norm() / expected.norm() < 0.05


def test_dense_attention(device):
    model, inputs = build(device, grid=GRID)
    expected = run(model, inputs)
    with dense_attention(model) as outer:
        with dense_attention(model, "int8") as setting:
            out, used = precisions(model, inputs)
        torch.testing.assert_close(run(model, inputs), expected, **CLOSE)
    assert used == ["int8"] * 2
    assert_rounded(out, expected)
    assert (setting.precision_calls, setting.exact_calls, setting.density) == (2, 0, None)
    assert (outer.precision_calls, outer.exact_calls) == (0, 2)
    assert torch.equal(run(model, inputs), expected)


def test_sparse_and_dense_layers_take_the_precision(device):
    model, inputs = build(device, grid=GRID)
    with window(model, layers=[0]):
        expected = run(model, inputs)
    setting = window(model, layers=[0], precision="int8")
    out, used = precisions(model, inputs)
    assert used == ["int8"] * 2
    assert_rounded(out, expected)
    assert (setting.sparse_calls, setting.precision_calls, setting.exact_calls) == (1, 2, 0)


def test_training_keeps_the_models_precision(device):
    model, inputs = build(device, grid=GRID)
    setting = dense_attention(model, "int8")
    model(**inputs).sample.sum().backward()
    assert "int8" not in precisions(model.train(), inputs)[1]
    assert setting.exact_reasons == {"they record gradients": 2, "the model is training": 2}


def test_a_compiled_model_with_adapters(device):
    peft = pytest.importorskip("peft")
    model, inputs = build(device, grid=GRID)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False)).eval()
    compiled, expected = torch.compile(model, backend="eager", fullgraph=True), run(model, inputs)
    with dense_attention(compiled, "int8") as setting:
        assert_rounded(run(compiled, inputs), expected)
    assert setting.precision_calls == 2


def test_a_bad_precision_is_refused(device):
    with pytest.raises(ValueError, match="precision must be one of"):
        dense_attention(build(device)[0], "fp4")

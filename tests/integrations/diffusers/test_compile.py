import pytest
import torch

from sparsetile.integrations.diffusers import dense_attention, sparse_attention
from tests.integrations.diffusers.test_wan import _exact_convolutions  # noqa: F401
from tests.integrations.diffusers.tiny import CLOSE, FAMILIES, REACH, SELECTION, VARIANTS, WINDOW, build


def exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("kind", ["qwen edit", *exhaustive(*FAMILIES, *VARIANTS[:-1])])
def test_one_graph(device, kind):
    case = build(kind, device)
    compiled = torch.compile(case.model, fullgraph=True, backend="eager")
    with sparse_attention(compiled, **SELECTION, window=REACH, dense_above=900) as setting:
        expected, calls = case.run(), setting.sparse_calls
        torch.testing.assert_close(case.run(compiled), expected, **CLOSE)
    assert setting.sparse_calls == 2 * calls


@pytest.mark.parametrize("kind", ["cogvideox", *exhaustive("wan", "flux")])
def test_a_compiled_model_follows_each_new_setting(device, kind):
    case = build(kind, device)
    compiled, stock = torch.compile(case.model, fullgraph=True, backend="eager"), case.run()
    for window in (REACH, (0, 0, 0)):
        with sparse_attention(compiled, **WINDOW | {"window": window}):
            torch.testing.assert_close(case.run(compiled), case.run(), **CLOSE)
    with dense_attention(compiled):
        torch.testing.assert_close(case.run(compiled), stock, **CLOSE)
    torch.testing.assert_close(case.run(compiled), stock, **CLOSE)


@pytest.mark.exhaustive
def test_repeated_blocks_share_their_code(device):
    case = build("qwen", device)
    setting = sparse_attention(case.model, **SELECTION)
    expected, densities = case.run(), setting.layer_densities
    setting.reset()
    case.model.compile_repeated_blocks(fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        torch.testing.assert_close(case.run(), expected, **CLOSE)
    assert setting.layer_densities == densities


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["flux", "hunyuan"])
def test_a_second_length_of_text(device, kind):
    case = build(kind, device)
    compiled = torch.compile(case.model, fullgraph=True, backend="aot_eager")
    sparse_attention(compiled, **WINDOW)
    for length in (6, 4):
        cut = {name: x[:, :length] for name, x in case.inputs.items() if name.startswith("encoder")}
        cut |= {"txt_ids": case.inputs["txt_ids"][:length]} if kind == "flux" else {}
        torch.testing.assert_close(case.run(compiled, **cut), case.run(**cut), **CLOSE)


@pytest.mark.exhaustive
def test_graph_breaks_inside_a_processor(device):
    case = build("qwen", device)
    setting = sparse_attention(case.model, **WINDOW)
    expected = case.run()
    case.model.enable_group_offload(device, offload_type="leaf_level")
    torch.testing.assert_close(case.run(torch.compile(case.model, backend="eager")), expected, **CLOSE)
    assert setting.sparse_calls == 4

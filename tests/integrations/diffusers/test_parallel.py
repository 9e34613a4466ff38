"""diffusers' context parallelism, on gloo. The oracle is the same setting in one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sparsetile.integrations.diffusers import dense_attention, parallel, sparse_attention
from tests.integrations.diffusers.tiny import CLOSE, REACH, SELECTION, WINDOW, build, diffusers, settings_for
from tests.integrations.distributed.ranks import Ranks

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = Ranks(2, "gloo", tmp_path_factory.mktemp("gloo"))
    yield group
    group.stop()


def split(model, **degrees):
    """diffusers looks for an accelerator, so the CPU has to pass for one."""
    with (
        mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device("cpu")),
        mock.patch.object(torch.accelerator, "device_count", return_value=1),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**degrees))
    return model


def check_settings(kind):
    case = build(kind)
    if "ltx" in kind:  # diffusers does not split the heads of its cross-attention's mask.
        case.inputs["encoder_attention_mask"] = None
    model = copy.deepcopy(case.model)
    with sparse_attention(model, **WINDOW):  # It may come before or after a setting.
        split(model, ulysses_degree=2)
    early, calibrated = SELECTION | {"layers": [0], "dense_above": 100}, {"settings": settings_for(model)}
    for options in (WINDOW, SELECTION | {"window": (0, 0, 0)}, early, calibrated):
        with sparse_attention(model, **options), sparse_attention(case.model, **options):
            torch.testing.assert_close(case.run(model), case.run(), **CLOSE)
    with dense_attention(model, "int8") as setting:
        assert 1e-5 < (case.run(model) - case.run()).norm() / case.run().norm() < 0.05
    assert setting.precision_calls and not setting.exact_calls


@pytest.mark.parametrize("kind", ["wan", "ltx", "ltx coordinates", "flux kontext", "qwen", "qwen edit"])
def test_heads_split_among_processes(ranks, kind):
    ranks.run(check_settings, kind)


def check_uneven_shares():
    """Only the text is uneven, since gloo could not gather an uneven output."""
    case = build("qwen")
    inputs = {name: x[:, :5] for name, x in case.inputs.items() if name.startswith("encoder")}
    model = split(copy.deepcopy(case.model), ulysses_degree=2, ulysses_anything=True)
    sparse_attention(model, **SELECTION)
    sparse_attention(case.model, **SELECTION)
    with mock.patch.object(torch.accelerator, "current_accelerator", return_value=torch.device("cpu")):
        torch.testing.assert_close(case.run(model, **inputs), case.run(**inputs), **CLOSE)


def test_uneven_shares(ranks):
    ranks.run(check_uneven_shares)


def test_shares_for_which_diffusers_misplaces_a_mask_are_refused():
    context = diffusers.ContextParallelConfig(ulysses_degree=3, ulysses_anything=True)
    with pytest.raises(ValueError, match=r"layer has a mask and processes with \[33, 32, 32\] tokens"):
        parallel.check_mask("layer", 90, 7, context)


def check_gradients_and_rings():
    case = build("flux")
    model = split(copy.deepcopy(case.model), ulysses_degree=2)

    def gradients():
        return torch.autograd.grad(model(**case.inputs, return_dict=False)[0].square().sum(), model.x_embedder.weight)

    expected = gradients()
    with dense_attention(model, "int8") as setting:
        torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-3)
    assert setting.exact_reasons == {"they record gradients": 2}
    with sparse_attention(model), pytest.raises(ValueError, match="records gradients under context parallelism"):
        gradients()
    with sparse_attention(case.model), pytest.raises(ValueError, match="ring_degree=2"):
        case.run(split(case.model, ring_degree=2))
    with pytest.raises(ValueError, match="ring_degree=2"):
        dense_attention(case.model)


def test_gradients_and_rings(ranks):
    ranks.run(check_gradients_and_rings)


def check_compiled():
    case = build("flux")
    model = split(copy.deepcopy(case.model), ulysses_degree=2)
    with sparse_attention(model, **SELECTION, window=REACH), sparse_attention(case.model, **SELECTION, window=REACH):
        torch.testing.assert_close(case.run(torch.compile(model, backend="eager")), case.run(), **CLOSE)


@pytest.mark.exhaustive
def test_compiled(ranks):
    ranks.run(check_compiled)

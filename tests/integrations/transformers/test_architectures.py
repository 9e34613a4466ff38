"""Every architecture that lets its attention be chosen gives eager attention's results, or is refused by name."""

import pytest
from transformers import CONFIG_MAPPING

from tests.integrations.transformers import comparison, shrinking
from tests.integrations.transformers.comparison import MATCHES, MATCHES_SDPA, REFUSED

SAMPLE = {
    "bridgetower": "an encoder whose layers claim to be causal",
    "deepseek_v32": "an indexer that picks keys",
    "deepseek_v4": "compressed keys, which extend the mask",
    "doge": "a mask that the model computes with",
    "gemma4_text": "head dim 512",
    "paligemma": "a prefix, an image, and a mask that is made twice",
    "phi4_multimodal_vision": "a vision tower that claims to be causal",
    "t5gemma2": "self-attention and cross-attention under one joined mask",
}

_IN_5_17 = (
    "axk2",
    "deepseek_v32",
    "glm_moe_dsa",
    "hy_v4",
    "glm5_next",
    "glm5_next_text",
    "qwen4_exp",
    "qwen4_exp_text",
)
REFUSALS = {
    **dict.fromkeys(("blt", "deepseek_v4", "videoprism_text_model", *_IN_5_17), "packed with bounds"),
    **dict.fromkeys(("minimax_m3_vl", "minimax_m3_vl_text"), "every case"),
}
"""All that may be refused. docs/guides/transformers.md lists the same."""


def cases():
    for kind in CONFIG_MAPPING.keys():  # noqa: SIM118 (Only `keys` leaves the configurations unimported.)
        yield pytest.param(kind, marks=() if kind in SAMPLE else pytest.mark.exhaustive)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", list(cases()))
def test_architecture(kind, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # EdgeTAM's defaults come from the Hub.
    if kind not in SAMPLE and shrinking.model_class(kind) is None:
        pytest.skip("it has no attention that can be chosen")
    try:
        verdicts, reached = comparison.compare(kind)
    except comparison.Untestable as cause:
        if kind in SAMPLE:
            raise
        pytest.skip(f"no tiny model of it runs: {cause}")
    assert reached or kind not in SAMPLE
    allowed = {
        case: (REFUSED,) * (REFUSALS.get(kind) in (case, "every case")) + (MATCHES, MATCHES_SDPA) for case in verdicts
    }
    assert not {case: verdict for case, verdict in verdicts.items() if not verdict.startswith(allowed[case])}

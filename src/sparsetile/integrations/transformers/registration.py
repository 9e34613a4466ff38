"""Everything that transformers learns of sparsetile."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers import auto

from sparsetile.checkpoints.experts import METHOD
from sparsetile.integrations.transformers.attention import attention_forward
from sparsetile.integrations.transformers.checkpoint import ExpertsConfig, ExpertsLoader, refuse_float_experts
from sparsetile.integrations.transformers.masks import make_mask

NAME = "sparsetile"


def register() -> None:
    """Add `attn_implementation="sparsetile"`, and let `from_pretrained` load models saved after `quantize_experts`.

    No model changes until it asks for that implementation. Calling this again does nothing.
    """
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    ExpertsInterface.register(METHOD, refuse_float_experts)
    if METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(METHOD)(ExpertsConfig)
        auto.register_quantizer(METHOD)(ExpertsLoader)

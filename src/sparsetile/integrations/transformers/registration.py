"""Everything that transformers learns of sparsetile."""

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sparsetile.integrations.transformers.architectures import NAME, choose_implementation
from sparsetile.integrations.transformers.attention import attention_forward
from sparsetile.integrations.transformers.batching import register_batching
from sparsetile.integrations.transformers.checkpoint import register_checkpoints
from sparsetile.integrations.transformers.masks import make_mask


def register() -> None:
    """Add `attn_implementation="sparsetile"`, and let `from_pretrained` load pruned models and 8-bit experts.

    No model changes until it asks for that implementation. Calling this again does nothing.
    """
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    PreTrainedModel.get_correct_attn_implementation = choose_implementation  # type: ignore[method-assign, assignment]
    register_checkpoints()
    register_batching()

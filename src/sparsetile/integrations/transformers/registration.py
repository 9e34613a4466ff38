"""Everything that transformers learns of sparsetile."""

from transformers import AttentionInterface, AttentionMaskInterface

from sparsetile.integrations.transformers.attention import attention_forward
from sparsetile.integrations.transformers.checkpoint import register_checkpoints
from sparsetile.integrations.transformers.masks import make_mask

NAME = "sparsetile"


def register() -> None:
    """Add `attn_implementation="sparsetile"`, and let `from_pretrained` load pruned models and 8-bit experts.

    No model changes until it asks for that implementation. Calling this again does nothing.
    """
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    register_checkpoints()

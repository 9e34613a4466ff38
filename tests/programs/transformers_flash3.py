"""transformers' `flash_attention_3` matches its eager attention, with sink logits and over pages too."""

import torch
import transformers
from shared import assert_near, on_sparsetile
from transformers.modeling_flash_attention_utils import _flash_attention_forward
from transformers.utils import import_utils
from transformers_flash import IDS, MASK, both_passes, build, check_continuous_batching, check_decoder

FLASH = "flash_attention_3"


def find_the_package():
    """transformers offers it only beside a CUDA GPU, and remembers the answer."""
    real, import_utils.is_torch_cuda_available = import_utils.is_torch_cuda_available, lambda: True
    assert import_utils.is_flash_attn_3_available() and import_utils.is_flash_attn_3_available(kernels_fallback_ok=True)
    import_utils.is_torch_cuda_available = real


def check_sinks():
    """transformers passes them only to a function whose signature has `s_aux`."""
    transformers.GptOssPreTrainedModel._compatible_flash_implementations = None  # Or it fetches a kernel from the hub.
    settings = {"num_key_value_heads": 1, "sliding_window": 9, "num_local_experts": 1, "num_experts_per_tok": 1}
    flash, eager = (
        build(transformers.AutoModelForCausalLM, transformers.GptOssConfig, attention, **settings)
        for attention in (FLASH, "eager")
    )
    with on_sparsetile():
        assert_near(both_passes(flash, IDS, MASK), both_passes(eager, IDS, MASK))


def check_paged_decoding():
    """The attention call alone, since continuous batching pages its decoding only on a GPU."""
    (q, k, v), pages = torch.randn(3, 1, 1, 2, 32).half(), torch.randn(2, 3, 16, 2, 32).half()
    keys, values = (torch.cat((x[2], x[0, :4], new[0])).float() for x, new in zip(pages, (k, v), strict=True))
    expected = torch.einsum("jh,jhd->hd", ((keys * q[0]).sum(-1) / 32**0.5).softmax(0), values)
    paged = {"k_cache": pages[0], "v_cache": pages[1], "block_table": torch.tensor([[2, 0, -1]]).int()}
    paged |= {"cu_seq_lens_k": torch.tensor([0, 21]).int(), "max_length_q": 1, "max_length_k": 21}
    with on_sparsetile("attention_with_cache"):
        out = _flash_attention_forward(q, k, v, None, 1, True, attn_implementation=FLASH, **paged)
    assert_near([out[0, 0], pages[0, 0, 4]], [expected, k[0, 0]])


if __name__ == "__main__":
    find_the_package()
    check_decoder(FLASH)
    check_sinks()
    check_continuous_batching(FLASH)
    check_paged_decoding()

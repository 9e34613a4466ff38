"""diffusers' FlashAttention-3 back ends match its native one."""

import torch
from diffusers.models import attention_dispatch
from diffusers_flash import both_passes, flux
from shared import assert_near, on_sparsetile

if __name__ == "__main__":
    native = both_passes("native")
    with on_sparsetile():
        assert_near(both_passes("_flash_varlen_3"), native, 0.03)

    # diffusers wraps this call in an operator of its own, which it registers for CUDA only and without a backward pass.
    operator = attention_dispatch._wrapped_flash_attn_3
    operator.register_kernel("cpu")(operator._init_fn)
    model, inputs = flux()
    model.set_attention_backend("_flash_3")
    with torch.no_grad(), on_sparsetile():
        assert_near([model(**inputs).sample], native[:1], 0.03)

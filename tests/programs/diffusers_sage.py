"""diffusers' sage back ends run in 8 bits and match its native one, under context parallelism too."""

import torch
from diffusers_flash import flux, parallel_configs
from shared import assert_near, on_two_ranks

import sparsetile

KERNELS = ("fp8_cuda", "fp8_cuda_sm90", "fp16_cuda", "fp16_triton")


def context_parallel(rank, size):
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    qkv = torch.randn(3, 2, 32, 2, 16, dtype=torch.bfloat16)
    expected = dispatch_attention_fn(*qkv, backend="native").chunk(size, 1)[rank]
    for parallel in parallel_configs(rank, size):
        out = dispatch_attention_fn(*qkv.chunk(size, 2)[rank].contiguous(), backend="sage", parallel_config=parallel)
        assert_near([out], [expected], 0.06)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    model, inputs = flux()
    native = model(**inputs).sample
    for backend in ("sage", "sage_varlen", *(f"_sage_qk_int8_pv_{kernel}" for kernel in KERNELS)):
        model.set_attention_backend(backend)
        with sparsetile.trace() as calls:
            assert_near([model(**inputs).sample], [native], 0.03)
        assert [call.precision for call in calls] == ["int8"] * 2, f"{backend} ran:\n{calls}"
    on_two_ranks(context_parallel)

"""diffusers imports every model, and its flash back ends match its native one, under context parallelism too."""

import diffusers
import torch
from shared import assert_near, on_sparsetile, on_two_ranks


def flux():
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes
    ).to(torch.bfloat16)
    shapes = {"hidden_states": (2, 24, 4), "encoder_hidden_states": (2, 8, 32), "pooled_projections": (2, 32)}
    inputs = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    return model, inputs | {"timestep": torch.rand(2), "img_ids": 9 * torch.rand(24, 3), "txt_ids": torch.zeros(8, 3)}


def both_passes(backend):
    model, inputs = flux()
    model.set_attention_backend(backend)
    out = model(**inputs).sample
    attention = model.transformer_blocks[0].attn
    return out, *torch.autograd.grad(out.float().square().sum(), [attention.to_q.weight, attention.to_v.weight])


def parallel_configs(rank, size):
    for ring, ulysses in ((size, 1), (1, size)):
        config = diffusers.ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses)
        mesh = torch.distributed.init_device_mesh("cpu", (ring, ulysses), mesh_dim_names=("ring", "ulysses"))
        parallel = diffusers.ParallelConfig(context_parallel_config=config)
        parallel.setup(rank, size, torch.device("cpu"), mesh=mesh)
        yield parallel


def context_parallel(rank, size):
    """The attention call alone, since a model's hooks for it look for an accelerator."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    qkv = [torch.randn(2, 32, 2, 16, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    upstream, expected = torch.randn_like(qkv[0]), dispatch_attention_fn(*qkv, backend="native")
    expected = [x.chunk(size, 1)[rank] for x in (expected, *torch.autograd.grad(expected, qkv, upstream))]
    for parallel in parallel_configs(rank, size):
        local = [x.detach().chunk(size, 1)[rank].contiguous().requires_grad_() for x in qkv]
        with on_sparsetile():
            out = dispatch_attention_fn(*local, backend="flash", parallel_config=parallel)
        assert_near([out], expected[:1])
        if not diffusers.__version__.startswith("0.36"):  # Its own backward functions return too few gradients.
            with on_sparsetile("attention_backward"):
                assert_near(torch.autograd.grad(out, local, upstream.chunk(size, 1)[rank]), expected[1:])


if __name__ == "__main__":
    for name in diffusers.models.__all__:
        getattr(diffusers.models, name)
    native = both_passes("native")
    for backend in ("flash", "flash_varlen"):
        with on_sparsetile():
            assert_near(both_passes(backend), native, 0.03)
    on_two_ranks(context_parallel)

"""A pruned diffusers model."""

import copy

import pytest
import torch

from sparsetile import densify, load_sparse, sparsify

diffusers = pytest.importorskip("diffusers")

SIZES = {"num_attention_heads": 2, "attention_head_dim": 24, "in_channels": 4, "out_channels": 4, "text_dim": 16}
SIZES |= {"freq_dim": 16, "ffn_dim": 32, "num_layers": 1, "rope_max_seq_len": 32}


@pytest.fixture
def wan(tmp_path):
    """In bf16, as `from_pretrained` gives it: with some modules in fp32."""
    diffusers.WanTransformer3DModel(**SIZES).save_pretrained(tmp_path / "dense")
    return diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "dense", torch_dtype=torch.bfloat16)


@torch.no_grad()
def run(model, device="cpu"):
    video, text = torch.arange(128).view(1, 4, 2, 4, 4).sin(), torch.arange(48).view(1, 3, 16).cos()
    return model(*(x.to(device) for x in (video.bfloat16(), torch.tensor([500]), text.bfloat16()))).sample.cpu()


def test_its_float32_layers_stay_dense_and_fusing_needs_densify(wan):
    report = sparsify(wan, "magnitude", progress=False)
    assert report.dense == {f"condition_embedder.time_embedder.linear_{n}": "kept in float32" for n in (1, 2)}
    expected = run(wan)
    with pytest.raises(TypeError, match="densify"):
        wan.fuse_qkv_projections()
    assert torch.equal(run(wan), expected)
    densify(wan)
    wan.fuse_qkv_projections()
    assert "blocks.0.attn1.to_qkv" in sparsify(wan, "magnitude", progress=False).pruned
    torch.testing.assert_close(run(wan), expected, atol=0.05, rtol=0)


def test_from_pretrained_refuses_it_until_it_is_densified(wan, tmp_path):
    empty = copy.deepcopy(wan)
    sparsify(wan, "magnitude", progress=False)
    wan.save_pretrained(tmp_path / "pruned")
    with pytest.raises(ValueError, match=r"use sparsetile\.save_sparse and load_sparse, or densify"):
        type(wan).from_pretrained(tmp_path / "pruned")
    weights = tmp_path / "pruned" / "diffusion_pytorch_model.safetensors"
    assert torch.equal(run(load_sparse(weights, model=empty)), run(wan))
    densify(wan)
    wan.save_pretrained(tmp_path / "densified")
    assert torch.equal(run(type(wan).from_pretrained(tmp_path / "densified", torch_dtype=torch.bfloat16)), run(wan))


def test_group_offloading(device, wan):
    sparsify(wan, "magnitude", progress=False)
    expected = run(wan)
    wan.enable_group_offload(device, offload_type="leaf_level")
    torch.testing.assert_close(run(wan, device), expected, atol=0.05, rtol=0)
    assert {weight.device.type for weight in wan.parameters() if weight.dtype == torch.uint8} == {"cpu"}

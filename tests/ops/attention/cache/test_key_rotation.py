"""Rotating queries and keys keeps their scores, and makes an fp8 cache of keys with a large channel more accurate."""

import pytest
import torch

import sparsetile


@pytest.mark.parametrize("dim", [1, 64, 72, 80, 96, 128, 512])
def test_the_rotation_is_orthogonal(dim):
    rotation = sparsetile.key_rotation(dim)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(dim))


def test_it_shrinks_the_error_of_a_channel_that_is_large_in_both():
    q, k, v = torch.randn(3, 1, 256, 1, 64)
    q[..., 5] += 16
    k[..., 5] += 16
    caches, slots = torch.empty(2, *k.shape, dtype=torch.float8_e4m3fn), torch.arange(256)

    def error(rotation):
        sparsetile.write_cache(*caches, k[0] @ rotation, v[0], slots)
        out = sparsetile.attention_with_cache(q @ rotation, *caches, torch.tensor([256]))
        return (out - sparsetile.attention(q, k, v)).norm()

    assert error(sparsetile.key_rotation(64)) < error(torch.eye(64)) / 3


@pytest.mark.parametrize("dim", [0, 513, 64.0])
def test_a_bad_head_dim_is_named(dim):
    with pytest.raises((TypeError, ValueError), match="head_dim"):
        sparsetile.key_rotation(dim)

"""Triton's kernels are launched without its own launcher, whatever its cache keeps of them."""

import pytest
import torch

import sparsetile
from tests.offline_triton import compile_in_subprocess


def launch():
    with sparsetile.use_backend("portable"):
        sparsetile.softmax(torch.randn(4, 8))


def test_a_cache_of_binaries_alone_is_enough(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert compile_in_subprocess(launch, 90) and not list(tmp_path.rglob("*.ptx"))

"""Dense products and cuSPARSELt, through PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from sparsetile.bench.peers import NEEDS_A_CARD
from sparsetile.bench.products import Product, dense_product
from sparsetile.bench.sparse_gemm.problem import Problem

Peer = Callable[[Problem], tuple[Product, bool]]
"""Gives the call to time, and whether its result is (tokens, rows)."""

FAMILIES = ("dense", "cusparselt")
DISTRIBUTIONS = ("nvidia-cusparselt-cu12", "nvidia-cusparselt-cu13")
CUSPARSELT = "cuSPARSELt default"


def dense_name(device: torch.device) -> str:
    return "dense cuBLAS" if device.type == "cuda" else "dense PyTorch"


def _dense(problem: Problem) -> tuple[Product, bool]:
    # PyTorch's int8 product wants more than 16 rows on its left.
    if problem.case.layout == "linear" and problem.case.dtype != torch.int8:
        return dense_product(problem.x, problem.dense.T), True
    return dense_product(problem.dense, problem.b), False


def _cusparselt(problem: Problem, searched: bool) -> tuple[Product, bool]:
    """It writes (rows, tokens) whatever the case's layout, which spares it a transposition."""
    case, compressed = problem.case, torch._cslt_compress(problem.dense)
    out_dtype = None if case.out_dtype == case.dtype else case.out_dtype
    product = partial(torch._cslt_sparse_mm, compressed, problem.b, out_dtype=out_dtype)
    if searched:
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        algorithm, splits, mode, _ = search(compressed, problem.b, None, None, out_dtype, False)
        product = partial(product, alg_id=algorithm, split_k=splits, split_k_mode=mode)
    return product, False


def find_peers(families: Sequence[str], device: torch.device) -> tuple[dict[str, Peer], dict[str, str]]:
    """The peers that are here, and why the others are not."""
    peers: dict[str, Peer] = {dense_name(device): _dense} if "dense" in families else {}
    if "cusparselt" not in families:
        return peers, {}
    if device.type != "cuda":
        return peers, {"cuSPARSELt": NEEDS_A_CARD}
    if not torch.backends.cusparselt.is_available():
        return peers, {"cuSPARSELt": "is not in this build of PyTorch"}
    peers[CUSPARSELT] = partial(_cusparselt, searched=False)
    peers["cuSPARSELt searched"] = partial(_cusparselt, searched=True)
    return peers, {}

"""Runs models of the transformers library on sparsetile. docs/guides/transformers.md is the manual."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError('this integration needs transformers: pip install "transformers>=5.17"') from error

from sparsetile.integrations.transformers.calibration import calibrate
from sparsetile.integrations.transformers.decoding import SparseDecoding, sparse_decoding
from sparsetile.integrations.transformers.experts import quantize_experts
from sparsetile.integrations.transformers.precision import AttentionPrecision, set_precision
from sparsetile.integrations.transformers.registration import register
from sparsetile.integrations.transformers.settings import PrefillSettings
from sparsetile.integrations.transformers.sparse import SparsePrefill, sparse_prefill

__all__ = [
    "AttentionPrecision",
    "PrefillSettings",
    "SparseDecoding",
    "SparsePrefill",
    "calibrate",
    "quantize_experts",
    "register",
    "set_precision",
    "sparse_decoding",
    "sparse_prefill",
]

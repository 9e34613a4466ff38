"""The operation behind `write_cache`."""

from sparsetile.ops.attention.cache_writing import portable
from sparsetile.ops.attention.cache_writing import torch as torch_backend
from sparsetile.ops.attention.cache_writing.call import Call, check, check_values
from sparsetile.runtime.operation import Operation

WRITE_CACHE = Operation(
    "write_cache_",
    Call,
    check=check,
    backends={"portable": portable.plan, "torch": torch_backend.plan},
    results=0,
    writes=("k_cache", "v_cache"),
    check_values=check_values,
)

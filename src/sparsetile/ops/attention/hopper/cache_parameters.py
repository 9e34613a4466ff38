"""The part of `Params` that all the kernels with a KV cache share."""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention import portable
from sparsetile.ops.attention import values as faults
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.hopper.parameters import Parameters
from sparsetile.runtime.plan import Plan, Steps

STRIDES = tuple(f"{cache}_{dimension}_stride" for cache in "kv" for dimension in ("page", "token", "head"))


def row_strides(form: Tensor) -> bytes:
    """Of q or the result, for `row_offset`."""
    return struct.pack("<3q", *(0, *form.stride())[-4:-1])


def most_keys(spec: Call, tokens: int) -> int:
    """That so many neighbouring queries see, as far as the host knows."""
    keys = spec.longest_k
    if spec.left >= 0 and spec.lefts is None and spec.sinks is None:
        keys = min(keys, spec.sink_tokens + spec.left + (spec.longest_q if spec.right < 0 else tokens + spec.right))
    return min(keys, spec.mask_width * spec.block_k or keys)


class CacheParameters(Parameters):
    """Making them allocates the results, and appends the new tokens with the portable back end's kernel."""

    def __init__(self, steps: Steps, spec: Call, pack: int, resizable: bool) -> None:
        super().__init__(steps, spec)
        self.report_faults()
        device, table, out = spec.q.device, spec.block_table, self._result()
        pages = spec.cache_rows if table is None else table
        self.values.update(
            results=out,
            result_strides=row_strides(out),
            lse=steps.empty(spec.lse_shape, torch.float32),
            pack=pack,
            pack_inverse=-(-(2**16) // pack),
            pages=pages,
            pages_stride=0 if pages is None else pages.stride(0),
            page_count=spec.k.shape[0],
            page_size=0 if table is None else spec.k.shape[1],
            bad_cache_seqlens=faults.CACHE_SEQLENS.flag(device),
            bad_cache_starts=faults.CACHE_STARTS.flag(device),
            bad_pages=(faults.CACHE_ROWS if table is None else faults.BLOCK_TABLE).flag(device),
        )
        for name, indices in (("seqlens", spec.cache_seqlens), ("starts", spec.cache_starts), ("pages", pages)):
            self.values[f"wide_{name}"] = int(indices is not None and indices.dtype == torch.int64)
        for name, scales, fault in zip("kv", (spec.k_scales, spec.v_scales), faults.CACHE_SCALES, strict=True):
            if scales is not None:
                self.values |= {
                    f"{name}_scales_stride": int(scales.shape[0] > 1),
                    f"bad_{name}_scales": fault.flag(device),
                }
        if spec.new_k is not None:
            clashes = portable.append(steps, spec, resizable)
            self.values.update(clashes=clashes, clash_tiles=0 if clashes is None else clashes.shape[1])
            self.values["new_tokens"] = -1 if spec.new_k.dim() == 3 else spec.new_k.shape[1]

    def _result(self) -> Any:
        """The kernels store eight bytes at a time, so a caller's tensor with other strides gets a copy."""
        into = self._spec.into
        if into is not None and into.stride(-1) == 1 and math.gcd(into.data_ptr() // 2, *into.stride()[:-1]) % 4 == 0:
            return into
        return self._steps.empty(self._spec.out_shape, self._spec.q.dtype)

    def returning(self) -> Plan:
        into, out = self._spec.into, self.values["results"]
        if into is not None and out is not into:
            self._steps.do(Tensor.copy_, into, out)
        return self._steps.returning(out if into is None else into, self.values["lse"])

"""The generator in wgmma.cuh gives the instruction that was asked for, in every width, type and form."""

import re
from collections import Counter

import pytest

from sparsetile.runtime import compiler
from tests.machine_code import instructions

pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason=str(compiler.unavailable()))

SOURCE = """
#include "wgmma.cuh"

template <class T, int N, bool A_IN_REGISTERS> __global__ __launch_bounds__(128) void gemm(SumOf<T>* out) {
  constexpr int K = 128 / sizeof(T);
  const Tile<T, 64, K> a{1024};
  const Tile<T, N, K> b{16384};
  Accumulator<N, SumOf<T>> d;
  Operand<T, K> operand;
  if constexpr (A_IN_REGISTERS) load_operand(operand, a.template rows<16>()), start_gemm_nt(d, operand, b);
  else start_gemm_nt(d, a, b);
  wgmma_wait<0>(d);
  out[threadIdx.x] = d[0] + d[N / 2 - 1];
}
"""
OPCODES = {
    "f16": "HGMMA.64x{}x16.F32",
    "bf16": "HGMMA.64x{}x16.F32.BF16",
    "e4m3": "QGMMA.64x{}x32.F32.E4M3.E4M3",
    "s8": "IGMMA.64x{}x32.S8.S8",
}


@pytest.mark.parametrize(
    ("element", "widths"),
    [
        ("f16", (8, 80, 256)),
        ("bf16", (24, 192)),
        ("e4m3", (64, 136)),
        ("s8", (16, 128)),
        pytest.param("f16", range(8, 257, 8), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_every_width_and_type_compiles_to_its_instruction(element, widths, tmp_path):
    kernels = [f"gemm<{element}, {width}, {form}>(SumOf<{element}>*)" for width in widths for form in ("false", "true")]
    (tmp_path / "gemms.cu").write_text(SOURCE + "".join(f"template __global__ void {kernel};" for kernel in kernels))
    binary, log = compiler.compile_program(compiler.Program(tmp_path / "gemms.cu"), "sm_90a")
    assert not re.search(r"warning|C75\d\d", log), log
    found = re.findall(r"^(\wGMMA\S*) R\d+, (gdesc|R)", "\n".join(instructions(binary)), re.MULTILINE)
    opcodes = [OPCODES[element].format(width) for width in widths]
    assert Counter(found) == {(opcode, left): 4 for opcode in opcodes for left in ("gdesc", "R")}


def test_an_8_bit_operand_that_is_not_k_major_is_refused(tmp_path):
    call = "__global__ void down(float* d) { Wgmma<8>::ss<e4m3, true>(d, 0, 0, 0); }"
    (tmp_path / "gemms.cu").write_text(SOURCE + call)
    with pytest.raises(compiler.CompileError, match="8-bit operands must be K-major"):
        compiler.compile_program(compiler.Program(tmp_path / "gemms.cu"), "sm_90a")

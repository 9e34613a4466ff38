"""Reads a packed weight as the threads of a sparse instruction do, by the tables of the PTX manual."""

import itertools

import pytest
import torch

from sparsetile import compress_2_4
from tests.ops.sparse24.oracle import DTYPES, draw_2_4


def instruction_operand(fragment, instruction, dtype):
    """The dense 64 rows that one instruction multiplies by, from its threads' registers."""
    size = dtype.itemsize
    registers = fragment[:4096].view(2, 128, 4, 4)[instruction].view(dtype).double().tolist()
    words = fragment[4096:].view(torch.int32).view(-1, 128)[instruction if size == 1 else 0].tolist()
    kept, nibbles = {}, {}
    for t in range(128):
        w, g, q = t // 32, t % 32 // 4, t % 4
        for r, e in itertools.product(range(4), range(4 // size)):
            kept[16 * w + g + 8 * (r % 2), (4 * q + 16 * (r // 2)) // size + e] = registers[t][r][e]
        for j in range(8):
            if size == 1:
                nibbles[16 * w + g + 8 * (q % 2), 8 * (q // 2) + j] = words[t] >> 4 * j & 15
            elif q // 2 == instruction:  # the selector
                nibbles[16 * w + g + 8 * (j // 4), 4 * (q % 2) + j % 4] = words[t] >> 4 * j & 15
    dense = [[0.0] * (64 // size) for _ in range(64)]
    assert len(nibbles) == 64 * 16 // size
    for (row, group), nibble in nibbles.items():
        assert nibble & 3 < nibble >> 2, "positions must ascend, in the padding too"
        dense[row][4 * group + (nibble & 3)] = kept[row, 2 * group]
        dense[row][4 * group + (nibble >> 2)] = kept[row, 2 * group + 1]
    return torch.tensor(dense, dtype=torch.float64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_registers_hold_the_weight_and_then_zeros(dtype):
    weight = draw_2_4(100, 301, dtype)
    packed = compress_2_4(weight)._packed
    bands = [torch.cat([instruction_operand(f, i, dtype) for f in band for i in (0, 1)], 1) for band in packed]
    seen = torch.cat(bands)
    assert packed.shape[1] % 2 == 0
    assert torch.equal(seen, torch.nn.functional.pad(weight.double(), (0, seen.shape[1] - 301, 0, 28)))

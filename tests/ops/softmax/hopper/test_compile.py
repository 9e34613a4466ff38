"""The Hopper kernels compile without spills, move whole vectors, and start every load before they wait for one."""

import itertools
import re
import subprocess
from pathlib import Path

import pytest
import torch

from sparsetile.ops.softmax.hopper.kernels import MAX_VECTORS, Variant, kernel_for, team_for
from sparsetile.runtime import compiler

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(bool(compiler.unavailable()), reason=str(compiler.unavailable()))

CAPACITIES = [2**power for power in range(2, MAX_VECTORS.bit_length())]
KINDS = [(False, 0), (False, 1), (False, 2), (False, 4), (True, 0)]  # backward, and the bytes of a mask's entry
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def variants():
    kinds = itertools.product(KINDS, DTYPES, (True, False))
    found = [Variant(backward, dtype, mask, aligned) for (backward, mask), dtype, aligned in kinds]
    return [variant for variant in found if (variant.dtype, variant.mask_bytes) != (torch.float32, 2)]


def instructions(binary, folder):
    (folder / "kernel").write_bytes(binary)
    disassembler = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "nvdisasm"
    text = subprocess.run([disassembler, "-c", folder / "kernel"], capture_output=True, text=True, check=True).stdout
    return re.findall(r"\*/\s+(?:@\S+ )?([A-Z][^;]*);", text)


def late_loads(lines):
    """The loads that start only after an instruction has read the result of an earlier one."""
    loaded = set()
    for at, line in enumerate(lines):
        target, _, sources = line.partition(",")
        if loaded & {int(number) for number in re.findall(r"\bR(\d+)", sources)}:
            return [later for later in lines[at:] if later.startswith("LDG")]
        if found := re.fullmatch(r"LDG\S*?(?:\.(64|128))? R(\d+)", target):
            loaded |= {int(found[2]) + i for i in range(int(found[1] or 32) // 32)}
    return []


def check(variant, team, folder):
    binary, log = compiler.compile_program(kernel_for(variant, team).program, "sm_90a")
    assert "warning" not in log and set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, (variant, log)
    lines = instructions(binary, folder)
    assert sum(line.startswith("STG.E.128") for line in lines) == team.vectors, variant
    assert sum(line.startswith("LDG.E.128") for line in lines) >= team.vectors * (1 + variant.backward), variant
    assert not late_loads(lines), variant


@pytest.mark.parametrize(
    "capacity", [*CAPACITIES[1::2], *(pytest.param(size, marks=pytest.mark.exhaustive) for size in CAPACITIES[::2])]
)
def test_every_team_compiles(capacity, tmp_path):
    team = team_for(capacity)
    assert team.lanes * team.cluster * team.vectors >= capacity
    assert team.threads * team.registers <= 65536
    # The teams take the variants in turn, so that each variant meets a small team and a large one.
    for variant in variants()[CAPACITIES.index(capacity) % 7 :: 7]:
        check(variant, team, tmp_path)

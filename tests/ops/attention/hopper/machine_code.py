"""Reads a kernel's loops in its machine code, above all for one fault of ptxas before 13.3.

When a loop holds a GEMM's left operand in registers throughout, and builds another of the same size in each pass,
ptxas can give both the same registers. The second pass then multiplies garbage, and no log says so.
"""

import re

from tests.machine_code import instructions


def disassemble(binary):
    """Instructions and labels of the warps that compute."""
    lines = instructions(binary)
    return lines[: next(at for at, line in enumerate(lines) if "USETMAXREG.DEALLOC" in line)]


def _loops(lines):
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    for at, line in enumerate(lines):
        target = re.search(r"BRA.*`\((.+)\)", line)
        if target and labels.get(target[1], at) < at:
            yield lines[labels[target[1]] : at]


def step_loop(lines):
    """The shortest loop that holds a GEMM."""
    return min((loop for loop in _loops(lines) if any("GMMA" in line for line in loop)), key=len)


def held_operands(lines):
    """For each loop that multiplies by queries that it does not load: their registers, and those that it writes."""
    for loop in _loops(lines):
        if any(re.search(r"STSM|STG\.E\.64", line) for line in loop):  # It stores a tile's results, and loads the next.
            continue
        # Q or dO is on the left of the integer GEMMs, and of the 16-bit ones that have no `.tnspB`.
        firsts = re.findall(r"[HI]GMMA\S* R\d+, R(\d+), gdesc\[UR\d+\],", "\n".join(loop))
        changes = [line for line in loop if not re.match(r"LOP3.LUT (R\d+),.* \1\b", line)]  # but for the workaround
        written = re.findall(r"^(?:@\S+ )?[A-Z][\w.]* R(\d+),", "\n".join(changes), re.MULTILINE)
        if firsts:
            yield {int(first) + i for first in firsts for i in range(4)}, set(map(int, written))

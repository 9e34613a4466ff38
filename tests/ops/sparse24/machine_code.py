"""Reads a Hopper kernel's machine code for writes to the registers of a sparse MMA that may still be running."""

import re

from tests.machine_code import instructions


def main_loop(binary):
    """The instructions of the innermost loop around the MMAs."""
    lines = instructions(binary)
    mmas = [at for at, line in enumerate(lines) if "GMMA" in line]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    for at in range(mmas[-1], len(lines)):
        target = re.search(r"BRA.*`\((.+)\)", lines[at])
        if target and labels[target[1]] < mmas[0]:
            return lines[labels[target[1]] : at]
    raise AssertionError("the MMAs are in no loop")


def overwritten_operands(loop):
    """The instructions that write the values or positions of an MMA before a wait has covered it."""
    groups, found = [set()], []
    for line in loop * 2:
        if mma := re.search(r"GMMA\S* R\d+, R(\d+), gdesc\S+, R\w+, (?:!?U?P\w+, )?R(\d+)", line):
            groups[-1] |= {int(mma[1]) + i for i in range(4)} | {int(mma[2])}
            groups += [set()] if "gsb0" in line else []
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", line):
            groups = groups[-1 - int(wait[1]) :]
        elif write := re.match(r"(?:@\S+ +)?([A-Z][\w.]*) (?:P\w, )?R(\d+),", line):
            width = 4 if ".128" in write[1] else 2 if re.search(r"\.64|WIDE|CS2R", write[1]) else 1
            if {int(write[2]) + i for i in range(width)} & set().union(*groups):
                found.append(line)
        else:
            assert "GMMA" not in line, line
    return found

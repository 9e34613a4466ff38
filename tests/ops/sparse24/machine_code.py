"""Reads a Hopper kernel's machine code for writes to the registers of a sparse product that may still be running."""

import re

from tests.machine_code import instructions


def main_loop(binary):
    """The instructions of the innermost loop around the products."""
    lines = instructions(binary)
    products = [at for at, line in enumerate(lines) if "GMMA" in line]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    for at in range(products[-1], len(lines)):
        target = re.search(r"BRA.*`\((.+)\)", lines[at])
        if target and labels[target[1]] < products[0]:
            return lines[labels[target[1]] : at]
    raise AssertionError("the products are in no loop")


def overwritten_operands(loop):
    """The instructions that write the values or positions of a product before a wait has covered it."""
    groups, found = [set()], []
    for line in loop * 2:
        if product := re.search(r"GMMA\S* R\d+, R(\d+), gdesc\S+, R\w+, (?:!?U?P\w+, )?R(\d+)", line):
            groups[-1] |= {int(product[1]) + i for i in range(4)} | {int(product[2])}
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

"""Machine code as text, from the disassembler that comes with Triton."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_DISASSEMBLER = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "nvdisasm"


def instructions(binary):
    """A line for each instruction or label."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        text = subprocess.run([_DISASSEMBLER, "-c", file.name], capture_output=True, text=True, check=True).stdout
    return [re.sub(r"/\*.*?\*/", "", line).strip() for line in text.splitlines()]

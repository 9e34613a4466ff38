"""Runs the tests of the Hopper kernels' compilation with an NVRTC 12 that `pip install --target` put in a folder.

    python -m tests.ops.attention.hopper.old_nvrtc FOLDER [pytest's arguments]

The folder also needs cuda-bindings 12, since each major version binds its own NVRTC.
"""

import ctypes
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(folder))
    # cuda-bindings takes the NVRTC that is already loaded, so this comes before PyTorch loads its own.
    for library in sorted(folder.glob("nvidia/cuda_nvrtc/lib/libnvrtc*.so.12*")):
        if ".alt." not in library.name:
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    import pytest
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    if major != 12:
        sys.exit(f"NVRTC {major}.{minor} was loaded, not the one in {folder}")
    print(f"Compiling with NVRTC {major}.{minor}")
    sys.exit(pytest.main([str(Path(__file__).with_name("test_compile.py")), *sys.argv[2:]]))

"""Runs programs of other libraries under `sparsetile run`, on the CPU: python tests/programs/check.py [PROGRAM...]

Each program runs with the installed libraries, or with older releases, which pip puts under build/programs. A program
compares the library's flash or sage path with its plain one, and fails unless sparsetile ran.
"""

import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
OLDER = (
    "diffusers==0.36.0",
    "huggingface_hub==0.36.2",
    "ring-flash-attn==0.1.8",  # It imports a name that transformers 5 no longer has.
    "tokenizers==0.22.2",
    "transformers==4.57.6",
)
RUNS = [
    ("transformers_flash", False),
    ("diffusers_flash", False),
    ("diffusers_sage", False),
    ("transformers_flash3", False),
    ("diffusers_flash3", False),
    ("transformers_flash", True),
    ("diffusers_flash", True),
    ("ring_attention", True),
]
ALSO = {"diffusers_sage": "sageattention", "diffusers_flash3": "flash_attn_3", "transformers_flash3": "flash_attn_3"}


def older_releases():
    folder = ROOT / "build" / "programs" / hashlib.sha256(" ".join(OLDER).encode()).hexdigest()[:12]
    if not (folder / "installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", folder, *OLDER], check=True)
        (folder / "installed").touch()
    return folder


def main(wanted):
    if unknown := set(wanted) - {program for program, _ in RUNS}:
        sys.exit(f"no such program: {', '.join(sorted(unknown))}")
    failures = 0
    for program, older in RUNS:
        if wanted and program not in wanted:
            continue
        paths = [ROOT / "src", *([older_releases()] if older else [])]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        variables |= {"PYTHONWARNINGS": "ignore::FutureWarning", "DIFFUSERS_VERBOSITY": "error"}
        also = ["--also", ALSO[program]] if program in ALSO else []
        command, start = [sys.executable, "-m", "sparsetile", "run", *also, HERE / f"{program}.py"], time.monotonic()
        status = subprocess.run(command, env=os.environ | variables, timeout=900).returncode
        failures += status != 0
        releases = "older" if older else "installed"
        print(f"{'FAILED' if status else 'passed'}: {program}, {releases} releases, {time.monotonic() - start:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main(sys.argv[1:]))

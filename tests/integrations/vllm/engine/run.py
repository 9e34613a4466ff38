"""Runs checks.py on a real vLLM engine, on the CPU: python tests/integrations/vllm/engine/run.py [PYTEST OPTION...]

vLLM's Python files and the libraries that they import go under build/vllm, and the environment is left as it is.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import distributions
from pathlib import Path

from huggingface_hub import snapshot_download
from packaging.requirements import Requirement

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[3]
VLLM = "vllm==0.36.0"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMPORTED = """aiohttp blake3 cachetools cbor2 cloudpickle fastapi ijson jsonschema llguidance meteorjson msgspec openai
oss-harmony partial-json-parser prometheus_client prometheus-fastapi-instrumentator psutil py-cpuinfo pybase64
python-json-logger pyzmq requests sentencepiece setproctitle tiktoken transformers loguru uvloop"""
ALONE = "apache-tvm-ffi compressed-tensors xgrammar"  # Their requirements would bring a second PyTorch.
PLATFORM = "[vllm.platform_plugins]\ncpu = tests.integrations.vllm.engine:choose_platform\n"
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def install(folder, *arguments):
    pip("install", "--no-compile", "--no-warn-conflicts", "--upgrade", "--target", folder, *arguments)


def install_vllm():
    """The compiled modules are left out. Each library is installed in a version that vLLM accepts."""
    folder = ROOT / "build" / "vllm" / hashlib.sha256(f"{VLLM}{IMPORTED}{ALONE}".encode()).hexdigest()[:12]
    if (folder / "installed").exists():
        return folder
    with tempfile.TemporaryDirectory() as downloads:
        pip("download", "--no-deps", "--only-binary", ":all:", "--dest", downloads, VLLM)
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if not name.endswith((".so", ".cubin"))])
    (vllm,) = distributions(name="vllm", path=[str(folder)])
    versions = {wanted.name: wanted.specifier for wanted in map(Requirement, vllm.requires)}
    for names, flags in ((IMPORTED, ()), (ALONE, ("--no-deps",))):
        install(folder, *flags, *(f"{name}{versions.get(name, '')}" for name in names.split()))
    (folder / "installed").touch()
    return folder


def install_plugins():
    """vLLM finds the back end through the entry point of our real wheel, and the CPU platform through another."""
    folder = ROOT / "build" / "vllm" / "plugins"
    install(folder, "--no-deps", "--no-build-isolation", ROOT)
    metadata = folder / "cpu_platform-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(PLATFORM)
    return folder


def environment():
    paths, state = [ROOT / "src", ROOT, install_plugins(), install_vllm()], str(ROOT / "build" / "vllm" / "state")
    smol = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    places = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": state, "VLLM_CONFIG_ROOT": state}
    return os.environ | VARIABLES | places | {"SMOL_FOLDER": smol}


if __name__ == "__main__":
    # The suite's conftest.py turns on Triton's interpreter, which vLLM would take for a working Triton.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--timeout", "600", HERE / "checks.py"]
    sys.exit(subprocess.run([*command, *sys.argv[1:]], env=environment(), cwd=ROOT).returncode)

"""The machine and the versions that a figure belongs to."""

import platform
from importlib import metadata

import torch

import sparsetile


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU ({platform.machine()}, {threads} thread{'s' if threads > 1 else ''})"


def installed_versions(*distributions: str) -> dict[str, str]:
    """The versions of those distributions that are installed."""
    versions = {}
    for name in distributions:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def describe_environment(device: torch.device) -> dict[str, str]:
    found = {
        "device": device_name(device),
        "sparsetile": sparsetile.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **installed_versions("triton"),
    }
    if device.type == "cuda":
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    return found

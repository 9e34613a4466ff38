"""The machine and the versions that a figure belongs to."""

import os
import platform
from importlib import metadata

import torch

import sparsetile

_SETTINGS = ("SPARSETILE_ATTENTION_PRECISION", "SPARSETILE_BACKEND", "SPARSETILE_CHECK")


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU ({platform.machine()}, {threads} thread{'s' if threads > 1 else ''})"


def describe_machine(device: torch.device) -> dict[str, str]:
    """The card, and the settings that change what a benchmark runs."""
    found = {"device": device_name(device)}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found["card"] = (
            f"sm{card.major}{card.minor}, {card.multi_processor_count} multiprocessors, "
            f"{card.total_memory / 2**30:.0f} GiB, {card.L2_cache_size / 2**20:.0f} MiB of L2 cache"
        )
    return found | {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)}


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

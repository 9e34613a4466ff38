"""An attention back end for vLLM. docs/guides/serving.md is the manual."""

from typing import Any

__all__ = ["register"]

NAME = "SPARSETILE"


def register() -> None:
    """Make `--attention-backend SPARSETILE` known to vLLM, which calls this by itself in each of its processes."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    # Every installed vLLM loads this plug-in. One that cannot name a new back end has to start all the same.
    if hasattr(AttentionBackendEnum, "register") and NAME not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(NAME, f"{__name__}.backend.SparsetileBackend")
        # A spawned engine or worker unpickles its configuration, and so this member, before it loads any plug-in.
        member.__reduce_ex__ = lambda protocol: (_registered_member, ())


def _registered_member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[NAME]

import pytest
import torch.distributed as dist

from tests.integrations.distributed.ranks import Ranks

collect_ignore_glob = [] if dist.is_available() else ["test_*.py"]


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    """By name. Each starts its processes at its first check."""
    kinds = {"gloo2": (2, "gloo"), "gloo4": (4, "gloo"), "nccl1": (1, "nccl")}
    groups = {name: Ranks(*kind, tmp_path_factory.mktemp(name)) for name, kind in kinds.items()}
    yield groups
    for group in groups.values():
        group.stop()


@pytest.fixture(params=["gloo2", "gloo4", pytest.param("nccl1", marks=pytest.mark.gpu)])
def ranks(request, groups):
    return groups[request.param]

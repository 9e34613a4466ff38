import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
import torch

from sparsetile.bench.attention.peers8 import find_peers
from sparsetile.compat import install

SUBMODULES = {
    "block_sparse_attn": ["block_sparse_attn_interface", "flash_attn_interface", "bert_padding", "utils.benchmark"],
    "flash_attn": ["flash_attn_interface", "bert_padding", "layers.rotary", "ops.triton.rotary", "utils.benchmark"],
    "flash_attn_3": ["flash_attn_interface"],
    "sageattention": ["core"],
}
TOP_LEVEL = (*SUBMODULES, "flash_attn_interface")


@pytest.fixture(autouse=True)
def _own_import_state(monkeypatch):
    def take_loaded():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in TOP_LEVEL}

    monkeypatch.setattr(sys, "meta_path", [f for f in sys.meta_path if not type(f).__module__.startswith("sparsetile")])
    before = take_loaded()
    yield
    take_loaded()
    sys.modules.update(before)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A FlashAttention-4 of the real one's form: no flash_attn/__init__.py, and imports of itself by its full name."""
    cute = tmp_path / "flash_attn" / "cute"
    cute.mkdir(parents=True)
    (cute / "__init__.py").write_text("from .interface import ANSWER\n")
    (cute / "interface.py").write_text("import flash_attn.cute.utils as utils\nANSWER = utils.ANSWER\n")
    (cute / "utils.py").write_text("ANSWER = 4\n")
    monkeypatch.syspath_prepend(tmp_path)
    return cute.parent


@pytest.mark.parametrize("package", SUBMODULES)
def test_every_module_resolves_to_ours(package):
    install(package)
    assert importlib.util.find_spec(package).name == package
    for name in (package, *(f"{package}.{submodule}" for submodule in SUBMODULES[package])):
        module, ours = importlib.import_module(name), importlib.import_module(f"sparsetile.compat.{name}")
        functions = {key: value for key, value in vars(ours).items() if callable(value)}
        assert functions or name == "flash_attn_3"
        assert all(getattr(module, key) is value for key, value in functions.items())
        assert (module.__name__, module.__file__) == (name, ours.__file__)
        assert importlib.util.find_spec(name).name == name
    first = SUBMODULES[package][0]
    assert getattr(sys.modules[package], first) is sys.modules[f"{package}.{first}"]
    with pytest.raises(ModuleNotFoundError, match=f"'{package}.missing'"):
        importlib.import_module(f"{package}.missing")


@pytest.mark.parametrize("package", SUBMODULES)
def test_version_is_known_to_package_metadata(package, tmp_path):
    install(package)
    assert importlib.metadata.version(package.replace("_", "-")) == importlib.import_module(package).__version__
    distribution = importlib.metadata.distribution(package)
    names = [package, "flash_attn_interface"] if package == "flash_attn_3" else [package]
    assert (distribution.name, distribution.read_text("top_level.txt").split()) == (package, names)
    assert not list(importlib.metadata.distributions(path=[str(tmp_path)]))


def test_names_that_programs_import_once_they_find_the_package():
    einops = pytest.importorskip("einops")
    install()
    assert importlib.util.find_spec("flash_attn.ops.triton.rotary") and not importlib.util.find_spec("flash_attn.cute")
    from flash_attn.bert_padding import rearrange
    from flash_attn.layers.rotary import RotaryEmbedding
    from flash_attn.ops.triton.rotary import apply_rotary

    x, quarter_turn = torch.tensor([[[[1.0, 2.0]]]]), (torch.zeros(1, 1), torch.ones(1, 1))
    assert apply_rotary(x, *quarter_turn).flatten().tolist() == [-2, 1]
    assert rearrange is einops.rearrange and issubclass(RotaryEmbedding, torch.nn.Module)


def test_sageattention_is_replaced_only_on_request(tmp_path, monkeypatch):
    (tmp_path / "sageattention.py").write_text("sageattn = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"no drop-in named 'sage'.*sageattention"):
        install("sageattention", "sage")
    install()
    flash_attn = importlib.import_module("flash_attn")
    assert importlib.import_module("sageattention").sageattn is None
    assert all(
        "sparsetile" not in d.metadata["Summary"] for d in importlib.metadata.distributions(name="sageattention")
    )
    with pytest.warns(UserWarning, match="sageattention was imported before"):
        install("sageattention")
    install()
    assert callable(importlib.import_module("sageattention").sageattn) and sys.modules["flash_attn"] is flash_attn
    assert importlib.metadata.version("sageattention") == "2.2.0"


def test_flash_attention_3_is_replaced_only_on_request_and_is_then_no_peer(tmp_path, monkeypatch):
    (tmp_path / "flash_attn_interface.py").write_text("def flash_attn_func(): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    install()
    present, absent = find_peers(["fa3"], torch.device("cuda"))
    assert len(present) == 1 and not absent
    with pytest.warns(UserWarning, match="flash_attn_interface was imported before"):
        install("flash_attn_3")
    present, absent = find_peers(["fa3"], torch.device("cuda"))
    assert not present and "own drop-in" in str(absent)
    short, long = map(importlib.import_module, ("flash_attn_interface", "flash_attn_3.flash_attn_interface"))
    assert len(long.__all__) == 6 and all(getattr(short, name) is getattr(long, name) for name in long.__all__)
    assert importlib.metadata.version("flash_attn_3") == "3.0.0"


def test_installing_twice_changes_nothing():
    install()
    module, finders = importlib.import_module("flash_attn"), list(sys.meta_path)
    install()
    assert sys.meta_path == finders and importlib.import_module("flash_attn") is module


@pytest.mark.parametrize("imported_first", [False, True])
def test_flash_attention_4_stays_importable(installed, imported_first):
    earlier = imported_first and importlib.import_module("flash_attn.cute")
    install()
    from flash_attn import cute, flash_attn_func

    assert cute.ANSWER == 4 and cute.__name__ == "flash_attn.cute" and earlier in (False, cute)
    assert flash_attn_func.__module__.startswith("sparsetile")


def test_an_original_that_was_imported_first_is_replaced_with_a_warning(installed):
    (installed / "__init__.py").write_text("from . import bert_padding\nflash_attn_func = None\n")
    (installed / "bert_padding.py").write_text("pad_input = None\n")
    assert importlib.import_module("flash_attn").flash_attn_func is None
    with pytest.warns(UserWarning, match="flash_attn was imported before"):
        install()
    module = importlib.import_module("flash_attn")
    assert callable(module.flash_attn_func) and callable(module.bert_padding.pad_input)

"""Each program runs under the runner and under `python`, which must agree."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import sparsetile
from sparsetile.compat._runner import run

SOURCE = Path(sparsetile.__file__).parent
LAUNCHER = "import sys\nfrom sparsetile.compat._runner import run\nif __name__ == '__main__':\n    run(sys.argv[1:])\n"
REPORT = """
import atexit, pickle, sys
class Marker: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Marker())))))
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), __builtins__)
print(sorted(set(globals()) - {"__annotations__"}), sys.modules["__main__"].__dict__ is globals())
"""
PROGRAMS = {
    "app/report.py": REPORT,
    "app/__main__.py": REPORT,
    "app/fails.py": "def inner():\n    raise KeyError('x')\ntry:\n    1 / 0\nfinally:\n    inner()\n",
    "exits.py": "import sys\nsys.exit(int(sys.argv[1]) if sys.argv[1].isdigit() else sys.argv[1])\n",
    "broken.py": "def f(:\n",
    "launcher/launch.py": LAUNCHER,
    # The runner needs no torch. A bare parent package spares most of these processes the seconds of its import.
    "light/sparsetile/__init__.py": f"__path__ = [{str(SOURCE)!r}]\n",
}


@pytest.fixture
def python(tmp_path):
    for name, text in PROGRAMS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link.py").symlink_to("app/report.py")

    def start(*argv, path=tmp_path / "light"):
        environment = os.environ | {"PYTHONPATH": str(path)}
        done = subprocess.run([sys.executable, *argv], cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return start


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("app/report.py --help -m x", 0),
        ("link.py", 0),
        ("app one", 0),
        ("-m app.report --flag", 0),
        ("-mapp", 0),
        ("exits.py 0", 0),
        ("exits.py 7", 7),
        ("exits.py message", 1),
        ("app/fails.py", 1),
        ("-m app.fails", 1),
        ("-m missing", 1),
        ("broken.py", 1),
    ],
)
def test_matches_python(python, command, status):
    expected = python(*command.split())
    assert expected[0] == status
    assert python("launcher/launch.py", *command.split()) == expected


def test_safe_path_and_a_missing_script(python):
    assert python("-P", "launcher/launch.py", "app/report.py") == python("-P", "app/report.py")
    status, _, message = python("launcher/launch.py", "missing.py")
    assert status == 2 and "can't open file" in message and "missing.py" in message


@pytest.mark.parametrize("argv", [[], ["-m"], ["-c", "pass"], ["--also"], ["--also", "sageattention"]])
def test_usage(capsys, argv):
    with pytest.raises(SystemExit) as stop:
        run(argv)
    assert stop.value.code == 2 and "usage: sparsetile run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "argv", [["--also", "sageattention,sage", "x.py"], ["--also=sage", "x.py"], ["--also", "x.py"]]
)
def test_an_unknown_drop_in_is_refused(capsys, argv):
    with pytest.raises(SystemExit) as stop:
        run(argv)
    assert stop.value.code == 2 and "there is no drop-in named" in capsys.readouterr().err


@pytest.mark.parametrize("also", [[], ["--also", "sageattention"], ["--also=flash_attn,sageattention"]])
def test_also_reaches_the_program_and_its_spawned_child(python, tmp_path, also):
    (tmp_path / "look.py").write_text(
        "import importlib.util, multiprocessing, sys\n"
        "print('sparsetile' in str(importlib.util.find_spec('sageattention')), sys.argv[1:], flush=True)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process().start()\n"
    )
    status, output, errors = python("launcher/launch.py", *also, "look.py", "--also", "x")
    assert (status, output) == (0, f"{bool(also)} ['--also', 'x']\n" * 2), errors


def test_a_program_and_its_spawned_child_get_the_drop_ins(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, torch\n"
        "from block_sparse_attn.bert_padding import unpad_input\n"
        "from flash_attn import flash_attn_func\n"
        "def work():\n"
        "    x = torch.ones(1, 4, 1, 8)\n"
        "    print(flash_attn_func(x, x, 3 * x).mean().item(), unpad_input(x, x[..., 0, 0])[3])\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=work)\n"
        "    child.start()\n"
        "    child.join()\n"
    )
    status, output, errors = python("launcher/launch.py", "train.py", path=SOURCE.parent)
    assert (status, output) == (0, "3.0 4\n"), errors


FAKE_TRANSFORMERS = {
    "transformers/__init__.py": "__version__ = '4.0'\n",
    "transformers/modeling_utils.py": "class AttentionInterface:\n    known = {}\n    register = known.__setitem__\n",
    "light/sparsetile/__init__.py": f"__path__.append({str(SOURCE)!r})\n",
    "light/sparsetile/integrations/__init__.py": "",
}
INTEGRATION = """
from transformers.modeling_utils import AttentionInterface
def register():
    AttentionInterface.register("sparsetile", lambda: "ours")
"""


@pytest.mark.parametrize(
    ("first_import", "integration", "printed"),
    [
        ("transformers.modeling_utils", INTEGRATION, "ours"),
        ("sparsetile.integrations.transformers", INTEGRATION, "ours"),
        ("transformers.modeling_utils", "from transformers import Newer", "5.17 or later, and failed on 4.0: cannot"),
    ],
)
def test_attention_is_registered_when_the_models_are_imported(python, tmp_path, first_import, integration, printed):
    """Small stand-ins show the order of events. tests/programs does the same with real releases."""
    for name, text in (FAKE_TRANSFORMERS | {"light/sparsetile/integrations/transformers.py": integration}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "model.py").write_text(
        "import sys, transformers\n"
        "assert 'transformers.modeling_utils' not in sys.modules\n"
        f"import {first_import}\n"
        "try:\n"
        "    print(transformers.modeling_utils.AttentionInterface.known['sparsetile']())\n"
        "except ImportError as error:\n"
        "    print(error)\n"
    )
    status, output, errors = python("launcher/launch.py", "model.py")
    assert status == 0 and printed in output, errors

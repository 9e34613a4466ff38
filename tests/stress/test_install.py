"""The package as users get it: installed outside the checkout, with its declared dependencies and no extras."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="links packages"), pytest.mark.xdist_group("install")]

ROOT = Path(__file__).parents[2]
USER = """
import sys
import sparsetile
from sparsetile.cli.app import dispatch

assert sparsetile.__file__.startswith(sys.prefix), sparsetile.__file__
assert dispatch(["demo"]) == 0
assert dispatch(["doctor"]) == 0
for option, file in (("--plot", "a.png"), ("--xlsx", "a.xlsx")):
    assert dispatch(["bench", "softmax", option, file]) != 0
try:
    sparsetile.QuantizedExperts(1, 8, 8).save("layer")
except ImportError as error:
    print(error)
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling"), pytest.importorskip("pip")
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (built,) = folder.iterdir()
    return built


def dependencies(distribution, extras=(), found=None):
    """All that installing it brings, as installed here."""
    found = {} if found is None else found
    for need in map(Requirement, distribution.requires or ()):
        wanted = not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and (key := (need.name, frozenset(need.extras))) not in found:
            found[key] = metadata.distribution(need.name)
            dependencies(found[key], need.extras, found)
    return found


def link(distributions, site):
    """Spares a download of several gigabytes, and brings in no other package."""
    for distribution in distributions:
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not os.path.lexists(site / name):
                (site / name).symlink_to(distribution.locate_file(name))


def test_the_wheel_holds_every_source_file_and_one_package(wheel):
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= set(names)
    assert all(name.startswith("sparsetile/") and not name.endswith(".pyc") for name in names)


def test_the_demo_runs_without_extras_and_missing_ones_are_named(wheel, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, site = home / "bin" / "python", Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        wheel,
        cwd=home,
    )
    (installed,) = metadata.distributions(path=[str(site)])
    link(dependencies(installed).values(), site)
    assert run(home / "bin" / "sparsetile", "--version", cwd=home)[0].strip() == f"sparsetile {installed.version}"
    out, errors = run(python, "-c", USER, cwd=home)
    assert "Check     passed" in out and "pip install safetensors" in out
    assert "pip install matplotlib" in errors and "pip install openpyxl" in errors

"""Runs Python in a new process, for what only a fresh interpreter can show."""

import os
import subprocess
import sys
from pathlib import Path

import sparsetile


def python_environment():
    """One in which Python imports the same sparsetile as this process."""
    paths = [str(Path(sparsetile.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def run_python(code, **variables):
    """What `code` prints, with `variables` added to the environment."""
    environment = python_environment() | variables
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout

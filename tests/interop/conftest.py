"""Tests against the original bitsandbytes, whose interpreter runs them.

BNB_BIN names the `bnb` program, and BNB_PYTHON an interpreter with our wheel.
"""

import json
import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def bnb():
    """Runs a command that must succeed, and returns its JSON."""
    program = os.environ.get("BNB_BIN")
    if not program:
        pytest.fail("set BNB_BIN to the path of the bnb program", pytrace=False)

    def run(*args):
        command = [program, *map(str, args), "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="session")
def our_python():
    """An interpreter in which `import bitsandbytes` gives this project's package."""
    python = os.environ.get("BNB_PYTHON")
    if not python:
        pytest.fail("set BNB_PYTHON to an interpreter that has our wheel installed", pytrace=False)
    return python

"""Tests of the `bnb` program against bitsandbytes and transformers. BNB_BIN names the program."""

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

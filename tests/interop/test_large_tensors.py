"""Our package on large tensors. The larger test needs 7 GB of memory."""

import subprocess
from pathlib import Path


def check(python, name):
    command = [python, Path(__file__).with_name("large_tensors.py"), name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_quantizing_takes_little_memory_beyond_its_result(our_python):
    check(our_python, "memory")


def test_more_than_2_to_the_31_elements_equal_their_pieces(our_python):
    check(our_python, "past_32_bits")

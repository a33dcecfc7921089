"""What a fresh process does: entry points, the diagnosis, and the first call."""

import subprocess
import sys

from bitsandbytes import _install


def python(folder, *args):
    """Runs with `folder` first on the import path."""
    return subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, text=True)


def distribution(folder, name, version):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return info


def test_backends_are_loaded_and_the_originals_metadata_is_reported(tmp_path):
    (tmp_path / "plugin.py").write_text("def load():\n    print('the plugin ran')\n")
    (distribution(tmp_path, "plugin", "1.0") / "entry_points.txt").write_text(
        "[bitsandbytes.backends]\nbroken = plugin:missing\nworking = plugin:load\n"
    )
    distribution(tmp_path, "bitsandbytes", "0.50.2")
    done = python(tmp_path, "-m", "bitsandbytes")
    assert "the plugin ran" in done.stdout and "the backend broken did not load" in done.stderr
    assert done.returncode == 1 and "metadata for version 0.50.2\n" in done.stdout


def test_the_originals_libraries_are_reported(tmp_path):
    assert _install.traces_of_the_original(tmp_path) == []
    (library := tmp_path / "libbitsandbytes_cpu.so").touch()
    assert _install.traces_of_the_original(tmp_path) == [str(library)]


def test_the_first_decode_of_odd_rows_loads_no_compiler(tmp_path):
    script = """
import sys, torch, bitsandbytes.functional as F
before = set(sys.modules)
assert F.dequantize_4bit(*F.quantize_nf4(torch.ones(3, 5))).eq(1).all()
assert not set(sys.modules) - before and "torch._inductor.compile_fx" not in before
"""
    done = python(tmp_path, "-c", script)
    assert done.returncode == 0, done.stderr

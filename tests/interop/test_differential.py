"""Runs the cases of `differential/` on both implementations, and compares every output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from differential import allowed

HERE = Path(__file__).parent
MANUAL = " ".join((HERE.parents[1] / "docs/python.md").read_text().split())
LEFT_OUT = set(re.findall(r"`([\w.]+)`", MANUAL.partition("## Left out")[2].partition(" ## ")[0]))


def _run(python, *files):
    # The original would otherwise compile for a minute, and look for kernels on the Hub.
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    command = [python, "-m", "differential", *files]
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(files[0])


@pytest.fixture(scope="module")
def runs(our_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    original = _run(sys.executable, folder / "original.pt")
    ours = _run(our_python, folder / "ours.pt", folder / "original.pt")
    assert "+rs." in ours["version"] and "+rs." not in original["version"]
    return original, ours


def _error(theirs, ours):
    if not (torch.is_tensor(theirs) and torch.is_tensor(ours)):
        return 0 if type(theirs) is type(ours) and theirs == ours else float("inf")
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return float("inf")
    if torch.equal(theirs, ours):
        return 0
    if not ours.is_floating_point():
        return (theirs != ours).double().mean().item()
    return ((theirs.double() - ours.double()).norm() / theirs.double().norm()).item()


def _brief(value):
    return f"{value.dtype}{list(value.shape)}" if torch.is_tensor(value) else repr(value)


def _mismatches(theirs, ours):
    errors = (theirs["error"], ours["error"])
    if ours["fails"] in ("both", "ours"):
        # A fault in the case itself is no refusal.
        refused = ours["error"] and not ours["error"].startswith(("NameError", "AttributeError"))
        if not refused or bool(theirs["error"]) != (ours["fails"] == "both"):
            yield f"{ours['fails']} should raise: {errors}"
    elif ours["error"] or (theirs["error"] and theirs["fails"] != "original"):
        yield f"raised: {errors}"
    elif not theirs["error"]:
        if different := theirs["outputs"].keys() ^ ours["outputs"].keys():
            yield f"only one has {sorted(different)}"
            return
        for key, (value, difference) in ours["outputs"].items():
            other = theirs["outputs"][key][0]
            bound = allowed.DIFFERENCES[difference].error if difference else 0
            if not (error := _error(other, value)) <= bound:
                yield f"{key}: {_brief(other)} and {_brief(value)} differ by {error:.2g} > {bound}"


def test_every_case_agrees_or_declares_its_difference(runs):
    original, ours = (run["cases"] for run in runs)
    assert {n: list(points) for n, points in original.items()} == {
        n: list(points) for n, points in ours.items()
    }
    found = [
        f"{name}[{label}] {mismatch}"
        for name, points in ours.items()
        for label, record in points.items()
        for mismatch in _mismatches(original[name][label], record)
    ]
    assert not found, "\n".join(found)


def test_every_difference_is_used_and_is_in_the_manual(runs):
    records = [record for points in runs[1]["cases"].values() for record in points.values()]
    used = {record["difference"] for record in records}
    used |= {name for record in records for _, name in (record["outputs"] or {}).values()}
    assert allowed.DIFFERENCES.keys() - used == set()
    assert [d.manual for d in allowed.DIFFERENCES.values() if d.manual not in MANUAL] == []


def test_every_public_name_exists_or_is_listed_as_left_out(runs):
    original, ours = (run["names"] for run in runs)
    missing = original.keys() - ours.keys()
    # A class that is left out takes its members with it.
    outermost = {name for name in missing if name.rpartition(".")[0] not in missing}
    assert sorted({name.rpartition(".")[2] for name in outermost} - LEFT_OUT) == []


def test_parameters_have_the_same_names_order_and_defaults(runs):
    original, ours = (run["names"] for run in runs)
    unequal = {
        name: (original[name], found)
        for name, found in ours.items()
        if found != original[name] and not _is_declared(name, found, original[name])
    }
    assert unequal == {}


def _is_declared(name, ours, theirs):
    for ending, (changed, manual) in allowed.OTHER_PARAMETERS.items():
        if f".{name}".endswith(f".{ending}") and manual in MANUAL:
            same_order = [key for key, _ in ours[: len(theirs)]] == [key for key, _ in theirs]
            return same_order and {key for key, _ in set(ours) ^ set(theirs)} == changed
    return False


def test_every_operator_has_the_same_arguments(runs):
    original, ours = (run["operators"] for run in runs)
    assert {name: ours.get(name) for name in original} == original


def test_every_public_callable_is_called_by_a_case(runs):
    original, ours = runs
    assert ours["uncalled"] == []
    assert original["operators"].keys() - set(ours["used_operators"]) == set()

"""`test_devices.py` runs the files here, which pytest does not collect by itself."""

import os

import drivers
import pytest
import torch
from simulation import Simulation


@pytest.fixture(scope="session")
def simulation():
    name = os.environ["SIMULATED_DEVICE"]
    torch.version.hip = "6.3" if name == "rocm" else None
    driver = {"cuda": drivers.Cuda, "rocm": drivers.Rocm, "other": drivers.Host}[name]()
    with Simulation(driver, "other" if name == "other" else "cuda") as simulation:
        yield simulation


@pytest.fixture
def driver(simulation):
    return simulation.driver


@pytest.fixture
def device(simulation):
    torch.manual_seed(0)
    return torch.device(simulation.kind, 0)

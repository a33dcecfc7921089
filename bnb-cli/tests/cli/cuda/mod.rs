//! The program and the libraries on the stand-in CUDA driver, which runs the PTX that we ship.

mod commands;
mod devices;
mod library;

use std::process::Command;

/// Gives `command` the stand-in driver, with devices of these compute capabilities.
fn stand_in<'a>(command: &'a mut Command, devices: &str) -> &'a mut Command {
    command.envs(bnb_cuda_stand_in::environment()).env("CUDA_STAND_IN_DEVICES", devices)
}

/// Runs `command` on a device with matrix units.
fn on_cuda(command: &mut Command) -> &mut Command {
    stand_in(command, "80").args(["--device", "cuda"])
}

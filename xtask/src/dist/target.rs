//! The platforms that we ship.

use std::env::consts::{ARCH, OS};

use anyhow::{Context, Result};
use object::Architecture;

use crate::cross;

/// The oldest glibc that the Linux artifacts run on.
pub const GLIBC: [u32; 2] = [2, 28];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub triple: &'static str,
    /// As `std::env::consts::OS` names it.
    pub os: &'static str,
    pub architecture: Architecture,
    /// The platform in the wheel's name.
    pub wheel_tag: &'static str,
}

pub const ALL: [Target; 4] = [
    target(cross::LINUX_X86, "linux", Architecture::X86_64, "manylinux_2_28_x86_64"),
    target(cross::LINUX_ARM, "linux", Architecture::Aarch64, "manylinux_2_28_aarch64"),
    target(cross::WINDOWS, "windows", Architecture::X86_64, "win_amd64"),
    target(cross::MACOS_ARM, "macos", Architecture::Aarch64, "macosx_11_0_arm64"),
];

const fn target(
    triple: &'static str,
    os: &'static str,
    architecture: Architecture,
    wheel_tag: &'static str,
) -> Target {
    Target { triple, os, architecture, wheel_tag }
}

/// Whether this machine can install the [`cross`] toolchain, which covers every target.
pub fn host_can_cross() -> bool {
    (OS, ARCH) == ("linux", "x86_64")
}

impl Target {
    pub fn named(triple: &str) -> Result<Self> {
        let known = || ALL.map(|target| target.triple).join(", ");
        let found = ALL.into_iter().find(|target| target.triple == triple);
        found.with_context(|| format!("{triple} is not one of {}", known()))
    }

    pub fn cpu(self) -> &'static str {
        self.triple.split('-').next().unwrap_or_default()
    }

    pub fn is_linux(self) -> bool {
        self.os == "linux"
    }

    pub fn is_host(self) -> bool {
        (self.os, self.cpu()) == (OS, ARCH)
    }

    /// Whether this machine can link for it.
    pub fn can_be_built(self) -> bool {
        self.is_host() || (self.is_linux() && host_can_cross())
    }

    /// The file name of the program.
    pub fn program(self) -> &'static str {
        if self.os == "windows" { "bnb.exe" } else { "bnb" }
    }
}

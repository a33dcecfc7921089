//! `manifest.json`, which lists a release's files.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const FILE: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The program's version.
    pub version: String,
    /// The date of a nightly build, as YYYYMMDD.
    pub nightly: Option<String>,
    pub artifacts: Vec<Artifact>,
    /// The targets that have no artifacts, because this machine cannot link for them.
    pub only_type_checked: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Archive,
    Wheel,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Artifact {
    pub file: String,
    pub kind: Kind,
    pub target: String,
    pub bytes: u64,
    pub sha256: String,
}

impl Artifact {
    /// Measures `folder/file`.
    pub fn of(folder: &Path, file: &str, kind: Kind, target: &str) -> Result<Self> {
        let contents =
            fs::read(folder.join(file)).with_context(|| format!("cannot read {file}"))?;
        let (bytes, sha256) = (contents.len() as u64, format!("{:x}", Sha256::digest(&contents)));
        Ok(Self { file: file.into(), kind, target: target.into(), bytes, sha256 })
    }

    pub fn megabytes(&self) -> String {
        format!("{:.1} MB", self.bytes as f64 / 1e6)
    }
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let text = fs::read(&path).with_context(|| {
            format!("cannot read {}. Run `cargo xtask dist` first", path.display())
        })?;
        serde_json::from_slice(&text).with_context(|| format!("{} is invalid", path.display()))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        Ok(fs::write(folder.join(FILE), serde_json::to_string_pretty(self)? + "\n")?)
    }
}

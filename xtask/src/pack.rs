//! Archives: `.tar.gz`, or else zip. Python's library handles both on every platform.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process;

/// Packs everything in `folder` as the file `archive`, whose path must be absolute.
pub fn create(archive: &Path, folder: &Path) -> Result<()> {
    let mut python = python(archive, "--create");
    for entry in fs::read_dir(folder)? {
        python.arg(entry?.file_name());
    }
    process::output(python.current_dir(folder), "cannot write the archive").map(drop)
}

/// Unpacks `archive` in a new temporary folder.
pub fn extract(archive: &Path) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    process::output(python(archive, "--extract").arg(folder.path()), "cannot unpack it")?;
    Ok(folder)
}

/// Every file under `folder`, sorted.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()));
    for entry in entries? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            found.extend(files(&entry.path())?);
        } else {
            found.push(entry.path());
        }
    }
    found.sort();
    Ok(found)
}

fn python(archive: &Path, action: &str) -> Command {
    let is_tar = archive.extension().is_some_and(|end| end == "gz");
    let mut python = Command::new("python3");
    python.args(["-m", if is_tar { "tarfile" } else { "zipfile" }, action]).arg(archive);
    python
}

//! A folder or a file that appears complete or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Error, ErrorKind, Result};

const STAGING_PREFIX: &str = ".bnb-partial-";
/// Inside a staging folder: the files so far, and a lock that their writer holds.
const FILES: &str = "files";
const LOCK: &str = "lock";

/// Collects files in a hidden folder, which is removed if it is dropped before the commit.
pub(crate) struct OutputFolder {
    target: PathBuf,
    overwrite: bool,
    /// Declared before `staging`: Windows cannot remove a file that is open.
    _lock: File,
    staging: TempDir,
    names: Vec<String>,
}

impl OutputFolder {
    /// Refuses a `target` that holds anything, unless `overwrite` is set, and one that holds any
    /// of the files `inputs` even then.
    pub fn create(target: &Path, overwrite: bool, inputs: &[PathBuf]) -> Result<Self> {
        // Making the missing folders of `new/..` would turn it into one that was never checked.
        let mut missing = target.ancestors().take_while(|dir| dir.symlink_metadata().is_err());
        if missing.any(|dir| dir.ends_with("..")) {
            let cause = "has `..` after a folder that does not exist";
            return Err(Error::new(ErrorKind::InvalidOptions, target, cause));
        }
        if let Ok(real_target) = target.canonicalize() {
            // An input may be a link into the target, or a link that lies in it.
            let is_target = |dir: &Path| dir.canonicalize().is_ok_and(|dir| dir == real_target);
            let mut places = inputs.iter().flat_map(|f| [Ok(f.clone()), f.canonicalize()]);
            if places.any(|file| file.is_ok_and(|file| is_target(parent(&file)))) {
                let cause = "holds the input, which is never overwritten; choose another folder";
                return Err(Error::new(ErrorKind::InvalidOptions, target, cause));
            }
        }
        check_target(target, overwrite)?;
        // An existing target may be a mount point, and a rename cannot cross one.
        let home = if target.is_dir() { target } else { parent(target) };
        let (staging, lock) = create_staging(home).map_err(Error::io(target))?;
        Ok(Self { target: target.to_owned(), overwrite, _lock: lock, staging, names: Vec::new() })
    }

    /// Where the file `name` will be after the commit.
    pub fn final_path(&self, name: &str) -> PathBuf {
        self.target.join(name)
    }

    /// Starts a file, whose name may have folders in it. The caller syncs it.
    pub fn create_file(&mut self, name: &str) -> Result<File> {
        let path = self.staging.path().join(FILES).join(name);
        self.names.push(name.to_owned());
        fs::create_dir_all(parent(&path))
            .and_then(|()| File::create_new(&path))
            .map_err(Error::io(&self.final_path(name)))
    }

    pub fn write_file(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut file = self.create_file(name)?;
        let written = file.write_all(bytes).and_then(|()| file.sync_all());
        written.map_err(Error::io(&self.final_path(name)))
    }

    /// Moves the files into place.
    ///
    /// In a folder that exists, files of an earlier output go first: those for which `is_stale`
    /// holds. The file written last vouches for the rest, so it leaves first and arrives last.
    pub fn commit(self, is_stale: impl Fn(&str) -> bool) -> Result<()> {
        check_target(&self.target, self.overwrite)?;
        let files = self.staging.path().join(FILES);
        if !self.target.is_dir() {
            return fs::rename(files, &self.target).map_err(Error::io(&self.target));
        }
        if let Some(name) = self.names.iter().find(|name| self.final_path(name).is_dir()) {
            let cause = "a folder has the name of an output file";
            return Err(Error::new(ErrorKind::InvalidOptions, &self.final_path(name), cause));
        }
        let present = entry_names(&self.target).map_err(Error::io(&self.target))?;
        for name in self.names.last().into_iter().chain(present.iter().filter(|n| is_stale(n))) {
            let path = self.final_path(name);
            if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
                fs::remove_file(&path).map_err(Error::io(&path))?;
            }
        }
        for name in &self.names {
            let path = self.final_path(name);
            fs::create_dir_all(parent(&path))
                .and_then(|()| fs::rename(files.join(name), &path))
                .map_err(Error::io(&path))?;
        }
        Ok(())
    }
}

/// Replaces the file `target` with what `write` writes, or leaves it as it was, even in a crash.
///
/// Makes the folders above it if they are missing.
pub(crate) fn replace_file(
    target: &Path,
    write: impl FnOnce(&mut File) -> Result<()>,
) -> Result<()> {
    let (staging, _lock) = create_staging(parent(target)).map_err(Error::io(target))?;
    let partial = staging.path().join(FILES).join("file");
    let mut file = File::create_new(&partial).map_err(Error::io(target))?;
    write(&mut file)?;
    file.sync_all().map_err(Error::io(target))?;
    drop(file);
    fs::rename(partial, target).map_err(Error::io(target))?;
    // Makes the rename last. Not every system can sync a folder, and either file is whole.
    let _ = File::open(parent(target)).and_then(|dir| dir.sync_all());
    Ok(())
}

/// The names in a folder, sorted, less any that are not Unicode.
pub(crate) fn entry_names(dir: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir)? {
        names.extend(entry?.file_name().into_string());
    }
    names.sort();
    Ok(names)
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn check_target(target: &Path, overwrite: bool) -> Result<()> {
    if target.symlink_metadata().is_err() {
        return Ok(());
    }
    if !target.is_dir() {
        return Err(Error::new(ErrorKind::InvalidOptions, target, "exists and is not a folder"));
    }
    let names = entry_names(target).map_err(Error::io(target))?;
    if !overwrite && names.iter().any(|name| !name.starts_with(STAGING_PREFIX)) {
        return Err(Error::new(ErrorKind::OutputExists, target, "already exists and is not empty"));
    }
    Ok(())
}

fn create_staging(home: &Path) -> io::Result<(TempDir, File)> {
    fs::create_dir_all(home)?;
    remove_abandoned(home);
    let staging = tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(home)?;
    let lock = File::create_new(staging.path().join(LOCK))?;
    // Where locks do not work, nobody else gets this one either, so the folder is left alone.
    let _ = lock.lock();
    fs::create_dir(staging.path().join(FILES))?;
    Ok((staging, lock))
}

/// Frees the space taken by runs that were killed. Failing to do so harms nothing.
fn remove_abandoned(home: &Path) {
    let names = entry_names(home).unwrap_or_default();
    for name in names.iter().filter(|name| name.starts_with(STAGING_PREFIX)) {
        let dir = home.join(name);
        // `FILES` is made after the lock is taken, so a run that is starting is safe.
        let unlocked = || File::open(dir.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok());
        if dir.join(FILES).is_dir() && unlocked() {
            let _ = fs::remove_dir_all(&dir);
        }
    }
}

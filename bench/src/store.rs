//! Files that the peer takes seconds to make, kept between runs in `bench/target`.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;

/// The file that belongs to `key` and this version of the peer. If it is new, `make` writes it.
pub fn file(
    key: impl Hash,
    extension: &str,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (key, crate::ggml::version()).hash(&mut hasher);
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/weights");
    let path = folder.join(format!("{:016x}.{extension}", hasher.finish()));
    if !path.exists() {
        fs::create_dir_all(folder)?;
        let draft = path.with_extension(format!("{}.tmp", std::process::id()));
        make(&draft)?;
        fs::rename(draft, &path)?;
    }
    Ok(path)
}

//! Puts the stand-in where a child process looks for the driver.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, process};

/// The first name that cudarc tries.
pub const LIBRARY_NAME: &str = cfg_name("cuda.dll", "libcuda.dylib", "libcuda.so");
const SEARCH_PATH: &str = cfg_name("PATH", "DYLD_LIBRARY_PATH", "LD_LIBRARY_PATH");

const fn cfg_name(windows: &'static str, apple: &'static str, other: &'static str) -> &'static str {
    match (cfg!(windows), cfg!(target_vendor = "apple")) {
        (true, _) => windows,
        (_, true) => apple,
        _ => other,
    }
}

/// The library that cargo built beside the running test.
pub fn library() -> PathBuf {
    let test = env::current_exe().expect("a test knows its own path");
    test.with_file_name(format!("{DLL_PREFIX}bnb_cuda_stand_in{DLL_SUFFIX}"))
}

/// The variables under which a test's child process finds the stand-in as the driver.
pub fn environment() -> Vec<(&'static str, OsString)> {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    environment_of(FOLDER.get_or_init(|| {
        // A folder of its own, because cargo puts the library's on every test's search path.
        let folder = library().with_file_name("cuda-stand-in");
        let temporary = folder.join(process::id().to_string());
        fs::create_dir_all(&folder)
            .and_then(|()| fs::copy(library(), &temporary))
            .and_then(|_| fs::rename(&temporary, folder.join(LIBRARY_NAME)))
            .expect("the stand-in is a dependency of this test");
        folder
    }))
}

/// The same for a library called [`LIBRARY_NAME`] in `folder`.
pub fn environment_of(folder: &Path) -> Vec<(&'static str, OsString)> {
    let inherited = env::var_os(SEARCH_PATH);
    let folders = [folder.into()].into_iter().chain(inherited.iter().flat_map(env::split_paths));
    vec![(SEARCH_PATH, env::join_paths(folders).expect("the folder's name has no separator"))]
}

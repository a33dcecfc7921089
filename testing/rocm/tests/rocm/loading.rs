//! Finding the libraries, and what AMD's real ones say without a GPU.

use std::fs;
use std::process::Command;

use bnb_core::Error;

use crate::support::*;

fn assert_unavailable(words: &str) {
    for error in [bnb_rocm::devices().unwrap_err(), bnb_rocm::open(0).unwrap_err()] {
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

fn real() -> Child {
    Child::plain().with("ROCM_PATH", path_from("REAL_ROCM_PATH")).with("HIP_VISIBLE_DEVICES", "-1")
}

#[test]
fn the_real_library_reports_no_device() {
    real().passes("real", || assert_unavailable("HIP found no AMD GPU"));
}

#[test]
fn the_real_hiprtc_fills_the_cache_and_explains_failures() {
    real().passes("real", || {
        let folder = tempfile::tempdir().unwrap();
        let compile = |source| bnb_rocm::compile::compile(source, WAVE_64, Some(folder.path()));
        assert!(compile("__global__ void nothing() {}").unwrap().starts_with(b"\x7fELF"));
        assert!(compile("no_such_type one;").unwrap_err().to_string().contains("no_such_type"));
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    });
}

#[test]
fn a_library_that_is_already_loaded_is_preferred() {
    real().with("STAND_IN_HIP_ARCHITECTURE", WAVE_32).passes("loaded", || {
        let _loaded = load_stand_in();
        let devices = bnb_rocm::devices().unwrap();
        assert_eq!(devices[1].description, "HIP stand-in, gfx1100, 1.0 GiB");
        assert_eq!(calls(c"hipModuleLoadData"), 0);
    });
}

#[test]
fn a_library_without_our_functions_is_too_old() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("lib")).unwrap();
    let mut clang = Command::new("clang-22");
    clang.args(["-shared", "-x", "c", "/dev/null", "-o"]);
    assert!(clang.arg(root.path().join("lib/libamdhip64.so")).status().unwrap().success());
    Child::plain().with("ROCM_PATH", root.path()).passes("old", || assert_unavailable("too old"));
}

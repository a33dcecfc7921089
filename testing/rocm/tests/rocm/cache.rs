//! What makes hiprtc run again, and what it says when it fails.

use std::path::Path;

use bnb_rocm::compile::compile;

use crate::support::*;

const SOURCE: &str = "int one;";

/// Whether hiprtc had to run.
fn compiles(source: &str, architecture: &str, folder: &Path) -> bool {
    let before = calls(c"hiprtcCompileProgram");
    compile(source, architecture, Some(folder)).unwrap();
    calls(c"hiprtcCompileProgram") > before
}

#[test]
fn the_key_covers_source_architecture_and_versions() {
    let folder = tempfile::tempdir().unwrap();
    let child = || Child::stand_in(WAVE_64).with("FOLDER", folder.path());
    let compiles = |source, architecture| compiles(source, architecture, &path_from("FOLDER"));
    child().passes("first", || assert!(compiles(SOURCE, WAVE_64)));
    child().passes("again", || {
        assert!(!compiles(SOURCE, WAVE_64));
        assert!(compiles("int two;", WAVE_64));
        assert!(compiles(SOURCE, WAVE_32));
    });
    for version in ["STAND_IN_HIP_VERSION", "STAND_IN_HIPRTC_VERSION"] {
        child().with(version, "7").passes(version, || assert!(compiles(SOURCE, WAVE_64)));
    }
}

#[test]
fn a_second_open_compiles_nothing() {
    Child::stand_in(WAVE_64).passes("first", || drop(backend(0)));
    Child::stand_in(WAVE_64).passes("second", || {
        drop(backend(0));
        assert_eq!(calls(c"hiprtcCompileProgram"), 0);
    });
}

#[test]
fn a_failed_compilation_is_explained_and_not_kept() {
    on_stand_in(|| {
        let folder = tempfile::tempdir().unwrap();
        let error = |source| compile(source, WAVE_64, Some(folder.path())).unwrap_err().to_string();
        assert!(error("no_such_type one;").contains("no_such_type"));
        let steps = [
            c"hiprtcCreateProgram",
            c"hiprtcCompileProgram",
            c"hiprtcGetCodeSize",
            c"hiprtcGetCode",
        ];
        for function in steps {
            fail(function, 11);
            assert!(error(SOURCE).contains("(11)"), "{function:?}");
        }
        assert_eq!(calls(c"hiprtcDestroyProgram"), calls(c"hiprtcCreateProgram") - 1);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    });
}

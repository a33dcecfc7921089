//! A file that does not fit is refused at load, by name, and changes nothing.

use bnb::checkpoint::{Error, ErrorKind};
use bnb::optim::{Optimizer, SavedState};
use safetensors::SafeTensors;

use crate::support::*;

/// The state of `w` after two steps, and of `a`, which is loaded first.
fn saved(name: &str) -> Vec<u8> {
    let mut optimizer = pair(name, &[5000]);
    train(&mut optimizer, &mut noise::<f32>(0, 5000), 0..2);
    optimizer.step("a", &mut [0f32], &[1f32]).unwrap();
    state_of(&optimizer)
}

fn pair(name: &str, shape: &[usize]) -> Optimizer {
    let mut optimizer = optimizer(&CPU, group(name), shape);
    let other = optimizer.add_group(group("sgd")).unwrap();
    optimizer.add_parameter(other, "a", &[1]).unwrap();
    optimizer
}

fn load(optimizer: &mut Optimizer, file: &[u8]) -> Result<(), Error> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("state"), file).unwrap();
    optimizer.load(&SavedState::open(dir.path().join("state"))?)
}

fn refusal(mut optimizer: Optimizer, file: &[u8]) -> Error {
    let before = state_of(&optimizer);
    let error = load(&mut optimizer, file).unwrap_err();
    assert!(state_of(&optimizer) == before, "changed before failing with {error}");
    error
}

fn overwrite(mut file: Vec<u8>, tensor: &str, bytes: &[u8]) -> Vec<u8> {
    let data = SafeTensors::deserialize(&file).unwrap().tensor(tensor).unwrap().data();
    let start = data.as_ptr().addr() - file.as_ptr().addr();
    file[start..][..bytes.len()].copy_from_slice(bytes);
    file
}

fn replace(mut file: Vec<u8>, old: &str, new: &str) -> Vec<u8> {
    let start = file.windows(old.len()).position(|found| found == old.as_bytes()).unwrap();
    file[start..][..old.len()].copy_from_slice(new.as_bytes());
    file
}

#[test]
fn the_state_of_another_optimizer_is_refused() {
    for (from, name, shape, cause) in [
        ("adam8bit", "adam8bit", &[6000][..], "[6000], found U8 of shape [5000]"),
        ("adam", "adam", &[50, 100], "[50, 100], found F32 of shape [5000]"),
        ("adam8bit", "adam", &[5000], "expected F32"),
        ("lion", "sgd", &[5000], "saved by lion, not by sgd"),
        ("adam", "lamb", &[5000], "saved by adam, not by lamb"),
    ] {
        let error = refusal(pair(name, shape), &saved(from));
        assert_eq!(error.tensor(), Some("state.w.state1"));
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_missing_or_unexpected_parameter_is_named() {
    let alone = || optimizer(&CPU, group("adam"), &[5000]);
    let error = refusal(pair("adam", &[5000]), &state_of(&alone()));
    assert_eq!((error.kind(), error.tensor()), (ErrorKind::MissingTensor, Some("state.a.step")));
    assert!(refusal(alone(), &saved("adam")).tensor().unwrap().starts_with("state.a."));
    let error = refusal(pair("adam", &[5000]), &replace(saved("adam"), "w.state2", "w.state3"));
    assert_eq!(error.tensor(), Some("state.w.state2"));
}

#[test]
fn impossible_values_are_named() {
    use ErrorKind::{Malformed, NonFinite};
    for (name, key, bytes, kind) in [
        ("adam8bit", "absmax1", bits(&[1.0, f32::NAN]), NonFinite),
        ("adam8bit", "absmax2", bits(&[f32::INFINITY]), NonFinite),
        ("adam8bit", "absmax2", bits(&[-1f32]), Malformed),
        ("adam8bit", "qmap1", bits(&[0.5f32]), Malformed),
        ("adam8bit", "qmap1", bits(&[-2f32]), Malformed),
        ("adam8bit", "qmap2", bits(&[f32::NAN]), NonFinite),
        ("adam8bit", "step", &[0xff; 8], Malformed),
        ("adam", "state2", bits(&[-1f32]), Malformed),
        ("rmsprop8bit", "state1", &[0], Malformed),
    ] {
        let tensor = format!("state.w.{key}");
        let error = refusal(pair(name, &[5000]), &overwrite(saved(name), &tensor, bytes));
        assert_eq!((error.kind(), error.tensor()), (kind, Some(&*tensor)), "{error}");
    }
}

#[test]
fn foreign_newer_and_truncated_files_are_refused() {
    let refuse = |file: &[u8]| refusal(pair("adam", &[5000]), file);
    let newer = refuse(&replace(saved("adam"), "version\":\"1", "version\":\"2"));
    assert!(newer.kind() == ErrorKind::Unsupported && newer.to_string().contains("version \"2\""));
    let foreign = refuse(&std::fs::read(fixture("peers.safetensors")).unwrap());
    assert_eq!(foreign.kind(), ErrorKind::Unsupported);
    for len in [0, 100, 30_000] {
        assert_eq!(refuse(&saved("adam")[..len]).kind(), ErrorKind::Malformed);
    }
}

#[test]
fn whatever_was_saved_loads_even_before_a_step_or_after_a_bad_one() {
    for name in RULES.into_iter().flat_map(|rule| [rule.to_owned(), format!("{rule}8bit")]) {
        let mut optimizer = optimizer(&CPU, group(&name), &[5000]);
        let mut gradient = noise::<f32>(1, 5000);
        gradient[..3].copy_from_slice(&[f32::NAN, f32::NEG_INFINITY, f32::MAX]);
        for _ in 0..3 {
            let file = state_of(&optimizer);
            load(&mut optimizer, &file).unwrap();
            optimizer.step("w", &mut noise::<f32>(0, 5000), &gradient).unwrap();
        }
    }
}

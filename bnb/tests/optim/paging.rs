//! What is paged, and what a step asks of a device.

use std::sync::Arc;

use bnb::Device;
use bnb::optim::Group;

use crate::remote::{self, Call, Remote};
use crate::support::*;

#[test]
fn a_paged_name_changes_nothing_else() {
    for (paged, plain) in [("paged_adamw_8bit", "adamw8bit"), ("PagedLion32bit", "lion")] {
        assert_eq!(group(paged), group(plain).with_paged(true));
        assert!(!group(plain).paged);
    }
    for name in ["paged", "paged8bit", "adam_paged", "paged_paged_adam"] {
        assert!(name.parse::<Group>().is_err(), "{name}");
    }
}

#[test]
fn only_the_moments_of_large_parameters_are_paged() {
    for (name, len, expected) in [
        ("paged_adamw8bit", 100_000, 200_000),
        ("paged_adamw8bit", 99_999, 0),
        ("paged_lamb", 100_000, 800_000),
        ("paged_ademamix8bit", 100_000, 300_000),
        ("paged_ademamix8bit", 50_000, 0),
        ("adamw8bit", 100_000, 0),
    ] {
        let paged = optimizer(&remote::device(), group(name), &[len]).paged_bytes();
        assert_eq!(paged, expected, "{name} of {len}");
    }
}

#[test]
fn the_host_runs_a_paged_group_unpaged() {
    let [paged, plain] = ["paged_ademamix8bit", "ademamix8bit"].map(|name| {
        let mut optimizer = optimizer(&CPU, group(name), &[100_000]);
        let mut values = noise::<f32>(0, 100_000);
        train(&mut optimizer, &mut values, 0..2);
        assert_eq!(optimizer.paged_bytes(), 0);
        (values, state_of(&optimizer))
    });
    assert!(paged == plain);
}

#[test]
fn a_step_prefetches_and_reuses_its_memory() {
    let backend = Arc::new(Remote::default());
    let device = Device::from_backend(backend.clone());
    let mut large = optimizer(&device, group("paged_adamw8bit"), &[100_000]);
    let mut small = optimizer(&device, group("paged_adamw8bit"), &[5000]);
    let mut values = noise::<f32>(0, 100_000);
    train(&mut large, &mut values, 0..1);
    backend.take_calls();

    train(&mut small, &mut values[..5000], 0..1);
    assert_eq!(backend.take_calls(), [Call::Launch]);
    train(&mut large, &mut values, 1..2);
    let expected = [Call::Prefetch(100_000), Call::Prefetch(100_000), Call::Launch];
    assert_eq!(backend.take_calls(), expected);
}

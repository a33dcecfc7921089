//! Every option is honoured or refused.

use bnb::optim::{Algorithm, Optimizer, OptimizerConfig, StateWidth};
use bnb::{Float, bf16, f16};

use crate::support::*;

#[test]
fn names_give_the_rule_and_the_width() {
    for (name, config, width) in [
        ("adamw8bit", OptimizerConfig::adamw(), StateWidth::Bits8),
        ("AdamW_8bit", OptimizerConfig::adamw(), StateWidth::Bits8),
        ("adam", OptimizerConfig::adam(), StateWidth::Bits32),
        ("ademamix32bit", OptimizerConfig::ademamix(), StateWidth::Bits32),
        ("lars32bit", OptimizerConfig::lars(1e-3), StateWidth::Bits32),
    ] {
        assert_eq!((group(name).config, group(name).width), (config, width));
    }
    for name in ["", "8bit", "adam4bit", "adam32bit8bit", "amsgrad"] {
        let message = name.parse::<bnb::optim::Group>().unwrap_err().to_string();
        assert!(
            message.contains(&format!("{name:?}")) && message.contains("ademamix"),
            "{message}"
        );
    }
}

#[test]
fn nesterov_and_dampening_change_the_step() {
    let end = |group: bnb::optim::Group, steps| {
        descend(group.with_learning_rate(0.1), 0.0, steps, |_, _| 1.0)[0]
    };
    assert!((end(sgd(0.0, true), 1) + 0.19).abs() < 1e-7);
    assert!((end(sgd(0.5, false), 2) + 0.24).abs() < 1e-7);
    assert!(Optimizer::new(&CPU).add_group(sgd(0.5, true)).is_err());
}

#[test]
fn adams_weight_decay_is_decoupled() {
    let mut adam = group("adam").with_learning_rate(0.1);
    adam.config.weight_decay = 0.1;
    assert_eq!(descend(adam, 1.0, 1, |_, _| 0.0)[0], 0.99);
}

#[test]
fn lamb_and_lars_move_a_parameter_of_zeros() {
    for name in ["lamb", "lamb8bit", "lars", "lars8bit"] {
        assert!((descend(group(name), 0.0, 1, |_, _| 1.0)[0] + 1e-3).abs() < 1e-8, "{name}");
    }
}

#[test]
fn a_warm_up_of_zero_steps_is_no_schedule() {
    let end = |group| descend(group, 0.0, 3, |_, _| 1.0)[0];
    assert_eq!(end(scheduled("ademamix8bit", 0)), end(group("ademamix8bit")));
    assert_ne!(end(scheduled("ademamix8bit", 8)), end(group("ademamix8bit")));
}

#[test]
fn a_warm_up_from_a_first_beta_of_zero_is_refused_at_once() {
    let mut group = scheduled("ademamix", 8);
    if let Algorithm::AdEMAMix { beta1, .. } = &mut group.config.algorithm {
        *beta1 = 0.0;
    }
    let error = Optimizer::new(&CPU).add_group(group).unwrap_err();
    assert!(error.to_string().contains("warm-up"), "{error}");
}

#[test]
fn size_and_overrides_choose_the_width() {
    let bytes = |group, len| optimizer(&CPU, group, &[len]).state_bytes();
    let narrow = |len: usize| len + len.div_ceil(256) * 4 + 1024;
    let lion = group("lion8bit");
    assert_eq!((bytes(lion, 4095), bytes(lion, 4096)), (4095 * 4, narrow(4096)));
    assert_eq!(bytes(lion.with_min_8bit_size(0), 10), narrow(10));
    assert_eq!(bytes(group("lion"), 4096), 4096 * 4);

    let mut mixed = optimizer(&CPU, lion, &[5000]);
    mixed.add_parameter_with_width(0, "wide", &[5000], StateWidth::Bits32).unwrap();
    mixed.add_parameter_with_width(0, "narrow", &[10], StateWidth::Bits8).unwrap();
    assert_eq!(mixed.state_bytes(), narrow(5000) + 5000 * 4 + narrow(10));
}

#[test]
fn groups_keep_their_own_settings_and_parameters_their_own_steps() {
    let mut optimizer = optimizer(&CPU, group("lion").with_learning_rate(1.0), &[1]);
    let other = optimizer.add_group(group("sgd").with_learning_rate(0.25)).unwrap();
    optimizer.add_parameter(other, "b", &[]).unwrap();
    let (mut w, mut b) = ([0f32], [0f32]);
    optimizer.step("w", &mut w, &[2f32]).unwrap();
    optimizer.step("b", &mut b, &[bf16::from_f32(2.0)]).unwrap();
    optimizer.set_config(0, OptimizerConfig::lion().with_learning_rate(0.5)).unwrap();
    optimizer.step("w", &mut w, &[2f32]).unwrap();
    assert_eq!((w, b), ([-1.5], [-0.5]));
    assert_eq!((optimizer.steps("w"), optimizer.steps("b")), (Some(2), Some(1)));
    optimizer.set_learning_rate(0.125).unwrap();
    assert!(optimizer.groups().iter().all(|group| group.config.learning_rate == 0.125));
}

#[test]
fn a_refused_call_changes_nothing() {
    let mut optimizer = optimizer(&CPU, group("adam"), &[2]);
    let (before, mut values) = (state_of(&optimizer), [1f32; 3]);
    for (refused, cause) in [
        (optimizer.step("w", &mut values, &[1f32; 3]), "`w` has 2 elements"),
        (optimizer.step("w", &mut values[..2], &[1f32]), "a gradient of 1"),
        (optimizer.step("v", &mut values, &[1f32; 3]), "`v` was never added"),
        (optimizer.add_parameter(0, "w", &[2]), "`w` has been added"),
        (optimizer.add_parameter(1, "v", &[2]), "no group 1"),
        (optimizer.add_parameter(0, "v", &[usize::MAX, 2]), "overflows"),
        (optimizer.set_learning_rate(f64::NAN), "learning rate"),
        (optimizer.set_config(0, OptimizerConfig::lamb()), "for adam, not for lamb"),
    ] {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!((state_of(&optimizer), values), (before, [1.0; 3]));
    assert_eq!(optimizer.groups(), [group("adam")]);
}

#[test]
fn a_rate_of_zero_leaves_every_type_unchanged() {
    fn check<T: Float>(name: &str) {
        let group = group(name).with_learning_rate(0.0).with_stochastic_rounding(1);
        let mut values = noise::<T>(0, 5000);
        train(&mut optimizer(&CPU, group, &[5000]), &mut values, 0..2);
        assert!(values == noise::<T>(0, 5000), "{name} {}", T::DTYPE);
    }
    for rule in RULES {
        check::<f32>(rule);
        check::<f16>(rule);
        check::<bf16>(rule);
    }
}

#[test]
fn stochastic_rounding_keeps_updates_that_bf16_would_lose() {
    let end = |name: &str, group| {
        let mut optimizer = Optimizer::new(&CPU);
        optimizer.add_group(group).unwrap();
        optimizer.add_parameter(0, name, &[4096]).unwrap();
        let mut values = vec![bf16::ONE; 4096];
        (0..200).for_each(|_| optimizer.step(name, &mut values, &[bf16::ONE; 4096]).unwrap());
        values
    };
    let seeded = |seed| group("adam8bit").with_stochastic_rounding(seed);
    assert!(end("w", group("adam8bit")) == [bf16::ONE; 4096]);
    let values = end("w", seeded(1));
    let mean = values.iter().map(|value| value.to_f64()).sum::<f64>() / 4096.0;
    assert!((mean - 0.8).abs() < 0.002, "{mean}");
    assert!(values == end("w", seeded(1)));
    assert!(values != end("w", seeded(2)) && values != end("v", seeded(1)));
}

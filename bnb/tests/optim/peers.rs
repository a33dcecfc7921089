//! 32-bit results against those that `fixtures/make.py` recorded.

use bnb::optim::Group;
use safetensors::SafeTensors;

use crate::support::*;

fn check(name: &str, mut group: Group, decay: f64, size: f32) {
    let file = std::fs::read(fixture("peers.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    let read = |name| bytemuck::pod_collect_to_vec::<u8, f32>(file.tensor(name).unwrap().data());
    let start: Vec<_> = read("start").iter().map(|value| value * size).collect();
    group.config = group.config.with_learning_rate(0.01).with_weight_decay(decay);
    let (mut optimizer, mut values) = (optimizer(&CPU, group, &[start.len()]), start.clone());
    for gradient in read("gradients").chunks(start.len()) {
        optimizer.step("w", &mut values, gradient).unwrap();
    }
    let expected = read(name);
    let typical_move = distance(&expected, &start) as f32 / (start.len() as f32).sqrt();
    for (i, (ours, theirs)) in values.iter().zip(&expected).enumerate() {
        // Each step rounds the parameter too, which matters where it barely moves.
        let allowed = 2e-5 * typical_move + 8.0 * f32::EPSILON * theirs.abs();
        assert!((ours - theirs).abs() <= allowed, "{name}, element {i}: {ours}, not {theirs}");
    }
}

#[test]
fn shared_rules_match_pytorch() {
    for name in ["adamw", "sgd", "rmsprop", "adagrad"] {
        check(name, group(name), 0.1, 1.0);
    }
    check("sgd nesterov", sgd(0.0, true), 0.1, 1.0);
    check("sgd dampening", sgd(0.3, false), 0.1, 1.0);
}

#[test]
fn the_other_rules_match_bitsandbytes() {
    for name in ["adam", "ademamix", "lion"] {
        check(name, group(name), 0.1, 1.0);
    }
    check("ademamix scheduled", scheduled("ademamix", 8), 0.1, 1.0);
}

#[test]
fn lamb_is_the_adam_of_bitsandbytes_clipped_by_its_corrected_norm() {
    check("lamb unclipped", group("lamb"), 0.1, 256.0);
    check("lamb", group("lamb"), 0.1, 1.0);
}

#[test]
fn lars_matches_bitsandbytes_on_a_cpu() {
    check("lars", group("lars"), 0.0, 1.0);
    check("lars decay", group("lars"), 0.1, 1.0);
}

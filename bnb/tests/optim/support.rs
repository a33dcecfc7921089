use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bnb::optim::{Algorithm, Extras, Group, Optimizer};
use bnb::{Device, Float};

pub const RULES: [&str; 9] =
    ["adam", "adamw", "ademamix", "lion", "sgd", "rmsprop", "adagrad", "lamb", "lars"];

pub static CPU: LazyLock<Device> = LazyLock::new(Device::cpu);

pub fn group(name: &str) -> Group {
    name.parse().unwrap()
}

/// AdEMAMix with both warm-ups of this length.
pub fn scheduled(name: &str, steps: u64) -> Group {
    let mut group = group(name);
    let Algorithm::AdEMAMix { alpha_warmup, beta3_warmup, .. } = &mut group.config.algorithm else {
        panic!("{name} has no schedules");
    };
    (*alpha_warmup, *beta3_warmup) = (NonZeroU64::new(steps), NonZeroU64::new(steps));
    group
}

pub fn sgd(dampening: f64, nesterov: bool) -> Group {
    let mut group = group("sgd");
    group.config.algorithm = Algorithm::Sgd { momentum: 0.9, dampening, nesterov };
    group
}

/// An optimizer of one parameter, `w`.
pub fn optimizer(device: &Device, group: Group, shape: &[usize]) -> Optimizer {
    let mut optimizer = Optimizer::new(device);
    let group = optimizer.add_group(group).unwrap();
    optimizer.add_parameter(group, "w", shape).unwrap();
    optimizer
}

/// Values in [-1, 1) that depend only on the seed.
pub fn noise<T: Float>(seed: u64, len: usize) -> Vec<T> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        T::from_f32((state >> 40) as f32 / 8388608.0 - 1.0)
    };
    std::iter::repeat_with(next).take(len).collect()
}

/// Takes these steps of one fixed sequence of gradients.
pub fn train<T: Float>(optimizer: &mut Optimizer, values: &mut [T], steps: Range<u64>) {
    for step in steps {
        optimizer.step("w", values, &noise::<T>(step + 1, values.len())).unwrap();
    }
}

/// Where 4,096 values end from `start`, given the gradient for each step and element.
pub fn descend(
    group: Group,
    start: f32,
    steps: usize,
    gradient: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let (mut optimizer, mut values) = (optimizer(&CPU, group, &[4096]), vec![start; 4096]);
    for step in 0..steps {
        let gradient: Vec<_> = (0..4096).map(|i| gradient(step, i)).collect();
        optimizer.step("w", &mut values, &gradient).unwrap();
    }
    values
}

pub fn bits<T: Float>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

pub fn distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>().sqrt()
}

/// The bytes of the file that it saves.
pub fn state_of(optimizer: &Optimizer) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    optimizer.save(dir.path().join("state"), &Extras::new()).unwrap();
    std::fs::read(dir.path().join("state")).unwrap()
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/optim/fixtures").join(name)
}

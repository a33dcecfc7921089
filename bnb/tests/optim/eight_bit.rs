//! Inputs on which 8-bit state can go wrong while 32-bit state does not.

use crate::support::*;

#[test]
fn an_element_with_no_gradient_stays_exactly_where_it_is() {
    for rule in RULES {
        let values =
            descend(group(&format!("{rule}8bit")), 0.0, 100, |_, i| f32::from(i % 256 == 0));
        for (i, &value) in values.iter().enumerate() {
            assert!(if i % 256 == 0 { value < 0.0 } else { value == 0.0 }, "{rule} {i}: {value}");
        }
    }
}

#[test]
fn a_tiny_gradient_beside_a_large_one_never_takes_too_large_a_step() {
    for (steps, tiny_steps, expected) in [(2, 1, -0.0011), (100, 100, -0.017)] {
        let gradient = |step, i| match i {
            0 => 1.0,
            1 if step < tiny_steps => 1e-4,
            _ => 0.0,
        };
        let moved = |name: &str| descend(group(name), 0.0, steps, gradient)[1];
        let adam = moved("adam8bit");
        assert!((adam / expected - 1.0).abs() < 0.1, "{adam}");
        for rule in ["adam", "ademamix", "rmsprop", "adagrad"] {
            let (narrow, wide) = (moved(&format!("{rule}8bit")), moved(rule));
            assert!(narrow < 0.0 && narrow >= wide * 1.01, "{rule}: {narrow} against {wide}");
        }
    }
}

#[test]
fn one_bad_gradient_harms_only_its_own_element() {
    for rule in ["adam", "ademamix", "rmsprop", "adagrad"] {
        for bad in [f32::INFINITY, f32::NAN, 1e25] {
            let group = group(&format!("{rule}8bit"));
            let clean = descend(group, 0.0, 4, |_, _| 1.0);
            let mut hit =
                descend(group, 0.0, 4, |step, i| if (step, i) == (1, 7) { bad } else { 1.0 });
            hit[7] = clean[7];
            assert!(hit == clean, "{rule} with {bad}: {} against {}", hit[0], clean[0]);
        }
    }
}

#[test]
fn an_infinite_gradient_spreads_through_no_average_and_no_norm() {
    for rule in ["lion8bit", "sgd8bit", "lamb8bit", "lars8bit", "lamb", "lars"] {
        let clean = descend(group(rule), 0.01, 4, |_, _| 1.0)[0] - 0.01;
        let gradient = |step, i| if (step, i) == (1, 7) { f32::INFINITY } else { 1.0 };
        for (i, value) in descend(group(rule), 0.01, 4, gradient).into_iter().enumerate() {
            assert!(i == 7 || ((value - 0.01) / clean - 1.0).abs() < 0.01, "{rule} {i}: {value}");
        }
    }
}

/// How far 20 steps move 5,000 weights of size 0.01.
fn movement(name: &str) -> Vec<f32> {
    let start: Vec<_> = noise::<f32>(0, 5000).iter().map(|value| value * 0.01).collect();
    let mut values = start.clone();
    train(&mut optimizer(&CPU, group(name), &[5000]), &mut values, 0..20);
    values.iter().zip(start).map(|(end, start)| end - start).collect()
}

#[test]
fn both_widths_move_alike_at_a_size_with_a_partial_block() {
    for rule in ["adamw", "ademamix", "sgd", "rmsprop", "adagrad", "lamb", "lars"] {
        let (narrow, wide) = (movement(&format!("{rule}8bit")), movement(rule));
        let error = distance(&narrow, &wide) / distance(&wide, &[0.0; 5000]);
        assert!(error > 0.0 && error < 0.025, "{rule}: {error}");
    }
}

#[test]
fn lamb_and_lars_clip_with_8_bit_state() {
    let length = |name| distance(&movement(name), &[0.0; 5000]);
    assert!(length("lamb8bit") * 10.0 < length("adam8bit"));
    assert!(length("lars8bit") * 10.0 < length("sgd8bit"));
}

//! The kernels that memory bandwidth limits move little more than they must.

use std::num::NonZeroU64;

use bnb_conformance::kit::{Rng, Tensor};
use bnb_core::ops::{MatmulShape, Packed4bit, Scales, State, Stored};
use bnb_core::optimizer::{OptimizerConfig, STATE_BLOCK};
use bnb_core::{BlockSize, Buffer, DType, Operation, Precision, QuantType, Queue};
use bnb_cuda_stand_in::Usage;

use crate::child::under;
use crate::host::unchecked;

/// Each buffer comes with how often it must move: once to be read, twice to be updated. All the
/// sectors that were touched count, and those of the `bulk` must be fully used.
fn assert_lean(name: &str, bulk: &[(&Buffer, u64)], scales: &[(&Buffer, u64)]) {
    let (mut least, mut moved) = (0, 0);
    for (index, (buffer, passes)) in bulk.iter().chain(scales).enumerate() {
        let usage = Usage::of(0, buffer.view().as_ptr());
        let needed = passes * buffer.view().byte_len() as u64;
        println!("{name}, buffer {index}: {needed} bytes needed, {usage:?}");
        assert!(usage.bytes >= needed);
        assert!(index >= bulk.len() || usage.bytes == 32 * usage.sectors, "sectors are part used");
        (least, moved) = (least + needed, moved + 32 * usage.sectors);
    }
    let ratio = moved as f64 / least as f64;
    println!("{name}: {ratio:.4} times the least traffic");
    assert!(ratio <= 1.1);
}

fn gaussian(queue: &Queue, dtype: DType, len: usize) -> Buffer {
    let bytes = Tensor::floats(dtype, &Rng::new(1).gaussian(len, 1.0)).bytes;
    let mut buffer = queue.allocate(dtype, len).unwrap();
    queue.copy(bnb_core::View::new(&bytes), buffer.view_mut().cast(DType::U8).unwrap()).unwrap();
    buffer
}

fn one_row(dtype: DType, precision: Precision, nested: bool) {
    let mut queue = Queue::new(unchecked(0));
    let shape = MatmulShape { rows: 1, out_features: 512, in_features: 4096 };
    let (len, block) = (shape.out_features * shape.in_features, BlockSize::DEFAULT);
    let packed = queue.upload(&Rng::new(2).bytes(len / 2)).unwrap();
    let blocks = block.count(len);
    let absmax = gaussian(&queue, DType::F32, if nested { blocks / 256 } else { blocks });
    let codes = queue.upload(&Rng::new(3).bytes(blocks)).unwrap();
    let [map, offset] = [256, 1].map(|len| gaussian(&queue, DType::F32, len));
    let input = gaussian(&queue, dtype, shape.in_features);
    let mut output = queue.allocate(dtype, shape.out_features).unwrap();

    let (scales, stored) = if nested {
        let (map, offset) = (map.view(), offset.view());
        let scales = Scales::Nested { codes: codes.view(), absmax: absmax.view(), map, offset };
        (scales, vec![(&codes, 1), (&absmax, 1)])
    } else {
        (Scales::Plain(absmax.view()), vec![(&absmax, 1)])
    };
    let weight = Packed4bit::new(QuantType::Nf4, block, len, packed.view(), scales).unwrap();
    let (weight, output) = (Stored::FourBit(weight), output.view_mut());
    let matmul = Operation::matmul(shape, input.view(), weight, None, output, precision);
    queue.run(matmul.unwrap()).and_then(|()| queue.synchronize()).unwrap();
    assert_lean(
        &format!("one {dtype} row, {precision}, nested: {nested}"),
        &[(&packed, 1)],
        &stored,
    );
}

fn adam(dtype: DType) {
    let (mut queue, len) = (Queue::new(unchecked(0)), 1 << 16);
    let update = OptimizerConfig::adam().update(NonZeroU64::MIN).unwrap();
    let (mut parameter, gradient) = (gaussian(&queue, dtype, len), gaussian(&queue, dtype, len));
    let mut moments = [0, 1].map(|index| {
        let codes = queue.upload(&Rng::new(3).bytes(len));
        let absmax = queue.upload(&vec![0.1f32; len / STATE_BLOCK]);
        [codes, absmax, queue.upload(&update.moments()[index].map()[..])].map(Result::unwrap)
    });
    let states = moments.iter_mut().map(|[codes, absmax, map]| State::Blockwise {
        codes: codes.view_mut(),
        absmax: absmax.view_mut(),
        map: map.view(),
    });
    let (values, states): (_, Vec<_>) = (parameter.view_mut(), states.collect());
    let step = Operation::optimizer_step(update, values, gradient.view(), states, None, None);
    queue.run(step.unwrap()).and_then(|()| queue.synchronize()).unwrap();

    let [first, second] = &moments;
    let bulk = [(&parameter, 2), (&gradient, 1), (&first[0], 2), (&second[0], 2)];
    assert_lean(&format!("8-bit Adam on {dtype}"), &bulk, &[(&first[1], 2), (&second[1], 2)]);
}

#[test]
fn the_one_row_4bit_kernel() {
    for settings in ["DEVICES=61", "DEVICES=80"] {
        under(settings, || {
            one_row(DType::F32, Precision::Strict, false);
            one_row(DType::BF16, Precision::Fast, false);
            one_row(DType::BF16, Precision::Fast, true);
        });
    }
}

#[test]
fn the_8bit_adam_step() {
    for settings in ["DEVICES=61", "DEVICES=80"] {
        under(settings, || [DType::F32, DType::BF16].into_iter().for_each(adam));
    }
}

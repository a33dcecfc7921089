//! One case for each family of kernels. Floats are `bf16`, and 4-bit codes are NF4 in blocks of 64.

use std::num::NonZeroU64;

use bnb::{BlockSize, Precision, QuantType, Result};
use bnb_core::format::{NESTED_BLOCK, Threshold, signed_map, unsigned_map};
use bnb_core::ops::{Int8Rows, MatmulShape, Packed4bit, ProductScales, Scales, State, Stored};
use bnb_core::optimizer::{OptimizerConfig, STATE_BLOCK};
use bnb_core::{Buffer, Layer, Operation, Queue, View, ViewMut};

use super::operands::{Content, Operand};

const BLOCK: BlockSize = BlockSize::DEFAULT;
const NF4: QuantType = QuantType::Nf4;

#[derive(Clone, Copy)]
pub struct Problem {
    pub shape: MatmulShape,
    pub precision: Precision,
}

pub struct Case {
    pub name: &'static str,
    /// Whether it multiplies rows of activations by the weight.
    pub multiplies: bool,
    pub operands: fn(Problem) -> Vec<Operand>,
    /// Starts one call on buffers in the order of `operands`.
    pub run: fn(&mut Queue, Problem, &mut [Buffer]) -> Result<()>,
}

pub const CASES: &[Case] = &[
    Case {
        name: "matmul_4bit",
        multiplies: true,
        operands: |p| [&p.four_bit()[..], &p.activations()].concat(),
        run: |queue, p, buffers| {
            let [packed, absmax, input, output] = views(buffers);
            let weight = p.packed(&packed, Scales::Plain(absmax.as_view()))?;
            p.layer(weight).forward(queue, input.as_view(), output)
        },
    },
    Case {
        name: "matmul_4bit_double_quant",
        multiplies: true,
        operands: |p| {
            let blocks = BLOCK.count(p.weights());
            let nested = [
                p.four_bit()[0],
                Operand::new(Content::Codes, blocks),
                Operand::new(Content::Scales, blocks.div_ceil(NESTED_BLOCK)),
                Operand::map(signed_map()),
                Operand::new(Content::Scales, 1),
            ];
            [&nested[..], &p.activations()].concat()
        },
        run: |queue, p, buffers| {
            let [packed, codes, absmax, map, offset, input, output] = views(buffers);
            let [codes, absmax, map, offset] = [codes, absmax, map, offset].map(ViewMut::into_view);
            let weight = p.packed(&packed, Scales::Nested { codes, absmax, map, offset })?;
            p.layer(weight).forward(queue, input.as_view(), output)
        },
    },
    Case {
        name: "matmul_4bit_transposed",
        multiplies: true,
        operands: |p| [&p.four_bit()[..], &p.activations()].concat(),
        run: |queue, p, buffers| {
            let [packed, absmax, grad_input, grad_output] = views(buffers);
            let weight = p.packed(&packed, Scales::Plain(absmax.as_view()))?;
            p.layer(weight).backward(queue, grad_output.as_view(), grad_input)
        },
    },
    Case {
        name: "matmul_float",
        multiplies: true,
        operands: |p| [&[p.floats()][..], &p.activations()].concat(),
        run: |queue, p, buffers| {
            let [weight, input, output] = views(buffers);
            p.layer(Stored::Float(weight.as_view())).forward(queue, input.as_view(), output)
        },
    },
    Case {
        name: "matmul_int8",
        multiplies: true,
        operands: |p| {
            let MatmulShape { rows, out_features, in_features } = p.shape;
            vec![
                p.int8()[0],
                Operand::new(Content::Int8, rows * in_features),
                Operand::new(Content::Sums, rows * out_features),
            ]
        },
        run: |queue, p, buffers| {
            let [weight, input, sums] = views(buffers);
            queue.run(Operation::matmul_int8(p.shape, input.as_view(), weight.as_view(), sums)?)
        },
    },
    Case {
        name: "linear_int8",
        multiplies: true,
        operands: |p| [&p.int8()[..], &p.activations()].concat(),
        run: |queue, p, buffers| {
            let [codes, scales, input, output] = views(buffers);
            let mut layer = p.layer(p.int8_rows(&codes, &scales)?);
            layer.threshold = Some(Threshold::DEFAULT);
            layer.forward(queue, input.as_view(), output)
        },
    },
    Case {
        name: "quantize_4bit",
        multiplies: false,
        operands: |p| [&p.four_bit()[..], &[p.floats()]].concat(),
        run: |queue, _, buffers| {
            let [packed, absmax, input] = views(buffers);
            queue.run(Operation::quantize_4bit(input.as_view(), NF4, BLOCK, packed, absmax)?)
        },
    },
    Case {
        name: "dequantize_4bit",
        multiplies: false,
        operands: |p| [&p.four_bit()[..], &[p.floats()]].concat(),
        run: |queue, p, buffers| {
            let [packed, absmax, output] = views(buffers);
            let source = p.packed(&packed, Scales::Plain(absmax.as_view()))?;
            queue.run(Operation::dequantize(source, 0, output)?)
        },
    },
    Case {
        name: "quantize_blockwise",
        multiplies: false,
        operands: Problem::blockwise,
        run: |queue, _, buffers| {
            let [codes, absmax, map, input] = views(buffers);
            let (input, map) = (input.as_view(), map.as_view());
            queue.run(Operation::quantize_blockwise(input, map, STATE_BLOCK, codes, absmax)?)
        },
    },
    Case {
        name: "dequantize_blockwise",
        multiplies: false,
        operands: Problem::blockwise,
        run: |queue, _, buffers| {
            let [codes, absmax, map, output] = views(buffers);
            let [codes, absmax, map] = [codes, absmax, map].map(ViewMut::into_view);
            queue.run(Operation::dequantize_blockwise(codes, absmax, map, STATE_BLOCK, output)?)
        },
    },
    Case {
        name: "quantize_int8_rows",
        multiplies: false,
        operands: |p| [&p.int8()[..], &[p.floats()]].concat(),
        run: |queue, p, buffers| {
            let [codes, scales, input] = views(buffers);
            let input = input.as_view();
            queue.run(Operation::quantize_int8_rows(p.matrix(), input, codes, scales, None)?)
        },
    },
    Case {
        name: "quantize_int8_columns",
        multiplies: false,
        operands: |p| {
            vec![p.int8()[0], Operand::new(Content::Scales, p.shape.in_features), p.floats()]
        },
        run: |queue, p, buffers| {
            let [codes, scales, input] = views(buffers);
            let input = input.as_view();
            queue.run(Operation::quantize_int8_columns(p.matrix(), input, codes, scales, None)?)
        },
    },
    Case {
        name: "dequantize_int8",
        multiplies: false,
        operands: |p| [&p.int8()[..], &[p.floats()]].concat(),
        run: |queue, p, buffers| {
            let [codes, scales, output] = views(buffers);
            queue.run(Operation::dequantize(p.int8_rows(&codes, &scales)?, 0, output)?)
        },
    },
    Case {
        name: "dequantize_int8_product",
        multiplies: false,
        operands: |p| {
            let [rows, columns] = p.matrix().map(|len| Operand::new(Content::Scales, len));
            vec![Operand::new(Content::Sums, p.weights()), rows, columns, p.floats()]
        },
        run: |queue, _, buffers| {
            let [sums, rows, columns, output] = views(buffers);
            let [sums, input, weight] = [sums, rows, columns].map(ViewMut::into_view);
            let scales = ProductScales { input, weight, bias: None };
            queue.run(Operation::dequantize_int8_product(sums, scales, output)?)
        },
    },
    Case {
        name: "optimizer_step_8bit",
        multiplies: false,
        operands: |p| {
            let len = p.weights();
            let (parameter, codes, absmax) = (
                Operand::updated(Content::Values, len),
                Operand::updated(Content::Codes, len),
                Operand::updated(Content::Scales, len.div_ceil(STATE_BLOCK)),
            );
            let [signed, unsigned] = [signed_map(), unsigned_map()].map(Operand::map);
            vec![parameter, p.floats(), codes, absmax, signed, codes, absmax, unsigned]
        },
        run: |queue, _, buffers| {
            let [parameter, gradient, codes1, absmax1, map1, codes2, absmax2, map2] =
                views(buffers);
            let states = [
                State::Blockwise { codes: codes1, absmax: absmax1, map: map1.as_view() },
                State::Blockwise { codes: codes2, absmax: absmax2, map: map2.as_view() },
            ];
            adamw(queue, parameter, gradient.as_view(), states)
        },
    },
    Case {
        name: "optimizer_step_32bit",
        multiplies: false,
        operands: |p| {
            let moment = Operand::updated(Content::Scales, p.weights());
            vec![Operand::updated(Content::Values, p.weights()), p.floats(), moment, moment]
        },
        run: |queue, _, buffers| {
            let [parameter, gradient, first, second] = views(buffers);
            adamw(queue, parameter, gradient.as_view(), [first, second].map(State::Full))
        },
    },
];

fn views<const N: usize>(buffers: &mut [Buffer]) -> [ViewMut<'_>; N] {
    let buffers: &mut [Buffer; N] = buffers.try_into().expect("a case takes all its operands");
    buffers.each_mut().map(Buffer::view_mut)
}

fn adamw<'a>(
    queue: &mut Queue,
    parameter: ViewMut<'a>,
    gradient: View<'a>,
    states: [State<'a>; 2],
) -> Result<()> {
    let update = OptimizerConfig::adamw().update(NonZeroU64::MIN)?;
    queue.run(Operation::optimizer_step(update, parameter, gradient, states, None, None)?)
}

impl Problem {
    pub fn weights(self) -> usize {
        self.shape.out_features * self.shape.in_features
    }

    fn matrix(self) -> [usize; 2] {
        [self.shape.out_features, self.shape.in_features]
    }

    fn floats(self) -> Operand {
        Operand::new(Content::Values, self.weights())
    }

    fn four_bit(self) -> [Operand; 2] {
        [
            Operand::new(Content::Codes, self.weights().div_ceil(2)),
            Operand::new(Content::Scales, BLOCK.count(self.weights())),
        ]
    }

    fn int8(self) -> [Operand; 2] {
        [
            Operand::new(Content::Int8, self.weights()),
            Operand::new(Content::Scales, self.shape.out_features),
        ]
    }

    fn blockwise(self) -> Vec<Operand> {
        vec![
            Operand::new(Content::Codes, self.weights()),
            Operand::new(Content::Scales, self.weights().div_ceil(STATE_BLOCK)),
            Operand::map(signed_map()),
            self.floats(),
        ]
    }

    /// A layer's input and output.
    fn activations(self) -> [Operand; 2] {
        let MatmulShape { rows, out_features, in_features } = self.shape;
        [
            Operand::new(Content::Values, rows * in_features),
            Operand::new(Content::Values, rows * out_features),
        ]
    }

    fn packed<'a>(self, packed: &'a ViewMut<'_>, scales: Scales<'a>) -> Result<Stored<'a>> {
        Ok(Packed4bit::new(NF4, BLOCK, self.weights(), packed.as_view(), scales)?.into())
    }

    fn int8_rows<'a>(self, codes: &'a ViewMut<'_>, scales: &'a ViewMut<'_>) -> Result<Stored<'a>> {
        Ok(Stored::Int8(Int8Rows::new(self.matrix(), codes.as_view(), scales.as_view())?))
    }

    fn layer(self, weight: Stored<'_>) -> Layer<'_> {
        let mut layer = Layer::new(self.shape, weight);
        layer.precision = Some(self.precision);
        layer
    }
}

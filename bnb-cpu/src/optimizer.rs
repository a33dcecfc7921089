//! The optimizer step: one pass over memory, a block of 256 at a time.

use bnb_core::format::Normalizer;
use bnb_core::ops::OptimizerStep;
use bnb_core::optimizer::{MAX_MOMENTS, Moment, Rule, STATE_BLOCK, StochasticRounding, Update};
use bnb_core::reference::{HostState, state_floor, tree_sum};
use bnb_core::{Floats, FloatsMut, Result};

use crate::backend::{Kernels, TASK_VALUES};
use crate::dequantize::decode_block;
use crate::encoder::Encoder8bit;
use crate::quantize::{Codes, VECTORS, max_bits};
use crate::simd::{ByteTable, LANES, Lane, Line, Simd, Vector, with_floats};
use crate::source::Source;

const LINES: usize = STATE_BLOCK / LANES;

/// How many values ahead to prefetch.
const LOOKAHEAD: usize = 3 * STATE_BLOCK;

pub fn workspace_bytes(op: &OptimizerStep<'_>) -> usize {
    let sums = if op.update_norm.is_some() { op.parameter.len().div_ceil(STATE_BLOCK) } else { 0 };
    2 * sums * size_of::<f32>()
}

/// A run of whole blocks of a parameter, with its gradient and state.
struct Part<'a> {
    start: usize,
    len: usize,
    parameter: FloatsMut<'a>,
    gradient: Floats<'a>,
    states: [Option<HostState<'a>>; MAX_MOMENTS],
}

impl Part<'_> {
    /// Lends the part out in pieces of a task's size.
    fn tasks(&mut self) -> impl ExactSizeIterator<Item = Part<'_>> {
        let (len, gradient) = (self.len, self.gradient);
        let mut parameter = self.parameter.reborrow();
        let mut states =
            self.states.each_mut().map(|state| state.as_mut().map(HostState::reborrow));
        (0..len).step_by(TASK_VALUES).map(move |start| {
            let len = TASK_VALUES.min(len - start);
            let states =
                states.each_mut().map(|state| state.as_mut().map(|state| state.split_off(len)));
            Part { start, len, parameter: parameter.split_off(len), gradient, states }
        })
    }
}

/// One block in `f32`. Lanes past the end of a short one hold anything.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Block {
    parameter: [Line; LINES],
    gradient: [Line; LINES],
    direction: [Line; LINES],
    states: [[Line; LINES]; MAX_MOMENTS],
}

impl Block {
    #[inline(always)]
    fn load<S: Simd>(&mut self, s: S, part: &Part<'_>, codecs: &Codecs, at: usize, len: usize) {
        with_floats!(FloatsMut, &part.parameter, |values| widen(
            s,
            &values[at..][..len],
            &mut self.parameter
        ));
        with_floats!(Floats, part.gradient, |values| widen(
            s,
            &values[part.start + at..][..len],
            &mut self.gradient
        ));
        for ((state, codec), lines) in part.states.iter().zip(codecs).zip(&mut self.states) {
            match (state, codec) {
                (Some(HostState::Full(values)), _) => widen(s, &values[at..][..len], lines),
                (Some(HostState::Blockwise { codes, absmax, .. }), Some(codec)) => {
                    let values = &mut lines.as_flattened_mut()[..len];
                    decode_block(
                        s,
                        &codec.map,
                        &codes[at..][..len],
                        absmax[at / STATE_BLOCK],
                        values,
                    );
                }
                _ => {}
            }
        }
    }

    /// Advances the state and finds the directions, in a loop of each rule's own.
    #[inline(always)]
    fn advance<S: Simd>(&mut self, s: S, update: &Update, ahead: &Lookahead) {
        match update.rule {
            Rule::Adam { .. } => self.advance_moments::<S, 2>(s, *update, ahead),
            Rule::Lion { .. } | Rule::Sgd { .. } | Rule::Normalized { .. } => {
                self.advance_moments::<S, 1>(s, *update, ahead)
            }
            _ => self.advance_moments::<S, MAX_MOMENTS>(s, *update, ahead),
        }
    }

    #[inline(always)]
    fn advance_moments<S: Simd, const N: usize>(
        &mut self,
        s: S,
        update: Update,
        ahead: &Lookahead,
    ) {
        for i in 0..LINES {
            ahead.prefetch(s, i);
            let mut state = [Vector(s, s.splat(0.0)); MAX_MOMENTS];
            for (state, lines) in state.iter_mut().zip(&self.states[..N]) {
                state.1 = s.load(&lines[i]);
            }
            let (p, g) =
                (Vector(s, s.load(&self.parameter[i])), Vector(s, s.load(&self.gradient[i])));
            s.store(&mut self.direction[i], update.direction(p, g, &mut state).1);
            for (state, lines) in state.iter().zip(&mut self.states[..N]) {
                s.store(&mut lines[i], state.1);
            }
        }
    }

    /// The largest magnitude of each of the first `moments` states, once elements with any state
    /// that is not finite have been zeroed.
    #[inline(always)]
    fn finite_maxima<S: Simd>(&mut self, s: S, moments: usize, len: usize) -> [u32; MAX_MOMENTS] {
        loop {
            let mut maxima = [0; MAX_MOMENTS];
            for (max, lines) in maxima.iter_mut().zip(&self.states[..moments]) {
                *max = max_bits(s, &lines.as_flattened()[..len]);
            }
            if maxima.iter().all(|&max| f32::from_bits(max).is_finite()) {
                return maxima;
            }
            let states = &mut self.states[..moments];
            for i in 0..len {
                if states.iter().any(|lines| !lines.as_flattened()[i].is_finite()) {
                    states.iter_mut().for_each(|lines| lines.as_flattened_mut()[i] = 0.0);
                }
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd, T: Lane>(s: S, values: &[T], lines: &mut [Line; LINES]) {
    values.decode(s, 0, &mut lines.as_flattened_mut()[..values.len()]);
}

#[inline(always)]
fn narrow<S: Simd, T: Lane>(s: S, lines: &[Line; LINES], values: &mut [T]) {
    lines.as_flattened().decode(s, 0, values);
}

/// Where each stream will be a few blocks on, and its bytes per line. The hardware's prefetcher
/// alone would idle while a block is computed.
struct Lookahead([(*const u8, usize); 2 + MAX_MOMENTS]);

impl Lookahead {
    #[inline(always)]
    fn new(part: &Part<'_>, at: usize) -> Self {
        fn stream<T>(values: &[T], at: usize) -> (*const u8, usize) {
            (values.as_ptr().wrapping_add(at + LOOKAHEAD).cast(), LANES * size_of::<T>())
        }
        let mut streams = [with_floats!(FloatsMut, &part.parameter, |values| stream(values, at));
            2 + MAX_MOMENTS];
        streams[1] = with_floats!(Floats, part.gradient, |values| stream(values, part.start + at));
        for (slot, state) in streams[2..].iter_mut().zip(part.states.iter().flatten()) {
            *slot = match state {
                HostState::Full(values) => stream(values, at),
                HostState::Blockwise { codes, .. } => stream(codes, at),
            };
        }
        Self(streams)
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&self, s: S, line: usize) {
        for &(first, bytes) in &self.0 {
            s.prefetch(first.wrapping_add(line * bytes));
        }
    }
}

/// Decodes 8-bit state, and encodes it with what is above 0 raised to at least `floor`.
struct Codec {
    map: ByteTable,
    encoder: Encoder8bit,
    floor: f32,
}

/// One for each 8-bit state tensor.
type Codecs = [Option<Codec>; MAX_MOMENTS];

impl Codec {
    fn new<S: Simd>(state: &HostState<'_>, moment: Moment) -> Option<Self> {
        let HostState::Blockwise { map, .. } = state else { return None };
        Some(Self {
            map: ByteTable::new(map),
            encoder: Encoder8bit::new::<S>(map),
            floor: state_floor(moment, map),
        })
    }
}

impl Codes for Codec {
    const PER_BYTE: usize = 1;

    #[inline(always)]
    fn write<S: Simd>(&self, s: S, mut y: [S::F32; VECTORS], output: &mut [u8]) {
        for y in y.iter_mut().filter(|_| self.floor != 0.0) {
            let raised = s.bits(s.max(s.splat(self.floor), *y));
            *y = s.with_bits(s.select(s.less(s.splat(0.0), *y), raised, s.bits(*y)));
        }
        self.encoder.write(s, y, output);
    }
}

/// What every block of one step shares.
struct Step {
    update: Update,
    rate: f32,
    rounding: Option<StochasticRounding>,
    codecs: Codecs,
}

impl Step {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, part: &mut Part<'_>) {
        let mut block: Block = bytemuck::Zeroable::zeroed();
        for at in (0..part.len).step_by(STATE_BLOCK) {
            let len = STATE_BLOCK.min(part.len - at);
            block.load(s, part, &self.codecs, at, len);
            block.advance(s, &self.update, &Lookahead::new(part, at));
            for (p, direction) in block.parameter.iter_mut().zip(&block.direction) {
                s.store(
                    p,
                    self.update
                        .step(Vector(s, s.load(p)), Vector(s, s.load(direction)), self.rate)
                        .1,
                );
            }
            with_floats!(FloatsMut, &mut part.parameter, |values| {
                self.store_parameter(
                    s,
                    &mut block.parameter,
                    part.start + at,
                    &mut values[at..][..len],
                );
            });
            self.store_states(s, &mut block, &mut part.states, at, len);
        }
    }

    #[inline(always)]
    fn store_parameter<S: Simd, T: Lane>(
        &self,
        s: S,
        lines: &mut [Line; LINES],
        start: usize,
        values: &mut [T],
    ) {
        if let Some(rounding) = self.rounding {
            for (i, value) in lines.as_flattened_mut().iter_mut().enumerate() {
                *value = rounding.apply(T::DTYPE, start + i, *value);
            }
        }
        narrow(s, lines, values);
    }

    #[inline(always)]
    fn store_states<S: Simd>(
        &self,
        s: S,
        block: &mut Block,
        states: &mut [Option<HostState<'_>>],
        at: usize,
        len: usize,
    ) {
        let maxima = block.finite_maxima(s, self.codecs.iter().flatten().count(), len);
        for (m, state) in states.iter_mut().flatten().enumerate() {
            match (state, &self.codecs[m]) {
                (HostState::Full(values), _) => {
                    narrow(s, &block.states[m], &mut values[at..][..len])
                }
                (HostState::Blockwise { codes, absmax, .. }, Some(encoder)) => {
                    let normalizer;
                    (absmax[at / STATE_BLOCK], normalizer) =
                        Normalizer::for_block(maxima[m], len == STATE_BLOCK);
                    encoder.encode_block(
                        s,
                        &block.states[m].as_flattened()[..len],
                        normalizer,
                        &mut codes[at..][..len],
                    );
                }
                (HostState::Blockwise { .. }, None) => unreachable!("8-bit state has an encoder"),
            }
        }
    }
}

/// A leaf of the norm's tree: the sum of the finite squares of a block's first `len` values.
#[inline(always)]
fn sum_of_squares<S: Simd>(s: S, lines: &mut [Line; LINES], len: usize) -> f32 {
    lines.as_flattened_mut()[len..].fill(0.0);
    let mut squares = [s.splat(0.0); LINES];
    for (square, line) in squares.iter_mut().zip(&*lines) {
        *square = s.finite_or_zero(s.mul(s.load(line), s.load(line)));
    }
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            squares[i] = s.add(squares[i], squares[i + half]);
        }
    }
    s.sum(squares[0])
}

impl<S: Simd> Kernels<'_, S> {
    pub fn optimizer_step(&self, op: OptimizerStep<'_>, workspace: &mut [f32]) -> Result<()> {
        let (s, update, len) = (self.simd, op.update, op.parameter.len());
        let (mut states, mut codecs) =
            ([const { None }; MAX_MOMENTS], [const { None }; MAX_MOMENTS]);
        for (m, (state, &moment)) in
            op.states.into_iter().flatten().zip(update.moments()).enumerate()
        {
            codecs[m] = Codec::new::<S>(states[m].insert(HostState::new(state)?), moment);
        }
        let mut whole = Part {
            start: 0,
            len,
            parameter: op.parameter.floats()?,
            gradient: op.gradient.floats()?,
            states,
        };
        let mut step = Step { update, rate: update.learning_rate, rounding: op.rounding, codecs };
        if let Some(norm) = op.update_norm {
            let sums = self.sums_of_squares(&step, &mut whole, workspace);
            norm.into_slice()?[0] = sums[1].sqrt();
            step.rate = update.clipped_rate(sums);
        }
        self.executor.for_each(whole.tasks(), |mut part| {
            s.enter(
                #[inline(always)]
                || step.apply(s, &mut part),
            )
        });
        Ok(())
    }

    /// Of the parameters and of the directions, leaving the state as it is.
    fn sums_of_squares(
        &self,
        step: &Step,
        whole: &mut Part<'_>,
        workspace: &mut [f32],
    ) -> [f32; 2] {
        let (s, blocks) = (self.simd, TASK_VALUES / STATE_BLOCK);
        let (parameters, directions) = workspace.split_at_mut(workspace.len() / 2);
        let leaves = parameters.chunks_mut(blocks).zip(directions.chunks_mut(blocks));
        self.executor.for_each(whole.tasks().zip(leaves), |(part, (parameters, directions))| {
            s.enter(
                #[inline(always)]
                || {
                    let mut block: Block = bytemuck::Zeroable::zeroed();
                    for (i, at) in (0..part.len).step_by(STATE_BLOCK).enumerate() {
                        let len = STATE_BLOCK.min(part.len - at);
                        block.load(s, &part, &step.codecs, at, len);
                        block.advance(s, &step.update, &Lookahead::new(&part, at));
                        parameters[i] = sum_of_squares(s, &mut block.parameter, len);
                        directions[i] = sum_of_squares(s, &mut block.direction, len);
                    }
                },
            );
        });
        [tree_sum(parameters), tree_sum(directions)]
    }
}

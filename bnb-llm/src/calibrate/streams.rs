//! The residual streams of the calibration text, between two blocks.

use std::rc::Rc;

use bnb::convert::Work;
use bnb::family::{Decoder, Keys};
use bnb::{Queue, Tensor};

use super::Kl;
use super::gradients::SavedGradients;
use super::samples::Samples;
use crate::matrix::{copy, pieces, rows_of, zeros};
use crate::model::{DecoderLayer, FreshBatch, LentPages, Pass, Sublayer, fresh_pages_shape};
use crate::{Divergence, Model, Result};

/// Sequences are packed until they have this many rows.
const PACK_ROWS: usize = 512;
/// How many rows of logits are compared at a time.
const COMPARED_ROWS: usize = 64;
const FILE: &str = "streams";

/// Sequences that go through the blocks together, and their streams in two models.
pub struct Pack {
    /// Its place among the packs of its text.
    index: usize,
    tokens: Vec<u32>,
    batch: FreshBatch,
    /// In the model to imitate.
    pub teacher: Stream,
    /// In the model that is being made.
    pub student: Stream,
}

/// All that one model's later blocks read of its earlier ones.
pub struct Stream {
    /// The residual stream.
    pub rows: Tensor,
    /// They hold zeros until their block has run.
    pub lent_pages: LentPages,
}

/// Text that calibration does not learn from.
pub struct HeldOut {
    pack: Pack,
    /// Its stream in the model that the student should beat.
    baseline: Stream,
}

/// Something of each of the three models that held-out text goes through.
pub struct Trio<'a, T> {
    pub teacher: &'a T,
    pub student: &'a T,
    pub baseline: &'a T,
}

pub struct Streams {
    /// The text that calibration learns from.
    pub taught: Vec<Pack>,
    held_out: Vec<HeldOut>,
}

impl Pack {
    /// A pass for `sublayer`, with the keys and values that earlier blocks have lent in `stream`.
    pub fn pass<'a>(
        &'a self,
        ends: &Model,
        queue: &'a mut Queue,
        sublayer: &Sublayer,
        stream: &Stream,
    ) -> Result<Pass<'a>> {
        let mut pass = self.batch.pass(ends, queue)?;
        pass.lent_pages = stream.lent_pages.clone();
        if sublayer.body.reads_layer_input() {
            // This leaves the embeddings for each layer in the pass.
            ends.begin_pass(&mut pass, &self.tokens)?;
        }
        Ok(pass)
    }

    /// The gradient of what the layer with the recorded `name` writes for it.
    pub fn gradient(&self, queue: &Queue, saved: SavedGradients<'_>, name: &str) -> Result<Tensor> {
        saved.load(queue, self.index, name, self.teacher.rows.shape())
    }

    /// `stream` after a whole block.
    fn advance(
        &self,
        ends: &Model,
        queue: &mut Queue,
        block: &DecoderLayer,
        stream: &Stream,
    ) -> Result<Stream> {
        let last = block.input_gate.as_ref().unwrap_or(&block.feed_forward);
        let mut pass = self.pass(ends, queue, last, stream)?;
        let input = copy(pass.queue, stream.rows.matrix())?;
        let hidden = block.enter(pass.queue, input)?;
        let (hidden, _) = block.forward(&mut pass, hidden, None, None, &last.after.identity())?;
        Ok(Stream { rows: hidden.stream, lent_pages: pass.lent_pages })
    }
}

impl Stream {
    /// The stream of `tokens` as it enters the first block.
    fn new(ends: &Model, queue: &mut Queue, batch: &FreshBatch, tokens: &[u32]) -> Result<Self> {
        let pass = batch.pass(ends, queue)?;
        let mut lent_pages = LentPages::new();
        for attention in ends.decoder().layers.iter().filter_map(|layer| layer.attention()) {
            if let Keys::Lent(layer) = attention.keys {
                let pages = zeros(pass.queue, fresh_pages_shape(attention, pass.batch))?;
                lent_pages.insert(layer, Rc::new(pages));
            }
        }
        Ok(Self { rows: ends.embed(pass.queue, tokens)?, lent_pages })
    }

    /// In the order in which they are saved.
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.rows].into_iter().chain(self.lent_pages.values().map(Rc::as_ref))
    }

    /// Takes the next of the `saved` values for each of its tensors.
    fn restore(&mut self, queue: &Queue, saved: &mut impl Iterator<Item = Vec<f32>>) -> Result<()> {
        let mut like =
            |old: &Tensor| queue.upload_tensor(&saved.next().unwrap_or_default(), old.shape());
        self.rows = like(&self.rows)?;
        for pages in self.lent_pages.values_mut() {
            *pages = Rc::new(like(pages)?);
        }
        Ok(())
    }
}

impl Streams {
    /// The streams as they enter the first block. `ends` has the embedding.
    pub fn new(ends: &Model, queue: &mut Queue, samples: &Samples) -> Result<Self> {
        let taught = embed(ends, queue, &samples.taught)?;
        let mut held_out = Vec::new();
        for pack in embed(ends, queue, &samples.held_out)? {
            let baseline = Stream::new(ends, queue, &pack.batch, &pack.tokens)?;
            held_out.push(HeldOut { pack, baseline });
        }
        Ok(Self { taught, held_out })
    }

    /// In the order in which they are saved.
    fn all(&mut self) -> Vec<&mut Stream> {
        let mut all = Vec::new();
        for pack in &mut self.taught {
            all.extend([&mut pack.teacher, &mut pack.student]);
        }
        for HeldOut { pack, baseline } in &mut self.held_out {
            all.extend([&mut pack.teacher, &mut pack.student, baseline]);
        }
        all
    }

    /// Saves them, as they are after this many `blocks`.
    pub fn save(&mut self, queue: &Queue, work: &Work, blocks: usize) -> Result<()> {
        let all: Vec<_> = self.all().into_iter().flat_map(|stream| stream.tensors()).collect();
        let lens: Vec<_> = all.iter().map(|tensor| tensor.view().len()).collect();
        Ok(work.save(FILE, blocks, &lens, |index| queue.download::<f32>(all[index].view()))?)
    }

    /// Takes up what an earlier run saved, and returns how many blocks that has passed.
    pub fn restore(&mut self, queue: &Queue, work: &Work) -> Result<usize> {
        let Some((blocks, saved)) = work.load::<f32>(FILE) else { return Ok(0) };
        let all = self.all();
        let tensors = all.iter().flat_map(|stream| stream.tensors());
        let fits = saved.iter().map(Vec::len).eq(tensors.map(|tensor| tensor.view().len()));
        if !fits || work.codes(blocks).is_none() {
            return Ok(0);
        }
        let mut saved = saved.into_iter();
        for stream in all {
            stream.restore(queue, &mut saved)?;
        }
        Ok(blocks)
    }

    /// Takes the held-out text through one block of each model.
    pub fn advance_held_out(
        &mut self,
        ends: &Model,
        queue: &mut Queue,
        blocks: &Trio<'_, DecoderLayer>,
    ) -> Result<()> {
        for HeldOut { pack, baseline } in &mut self.held_out {
            pack.teacher = pack.advance(ends, queue, blocks.teacher, &pack.teacher)?;
            pack.student = pack.advance(ends, queue, blocks.student, &pack.student)?;
            *baseline = pack.advance(ends, queue, blocks.baseline, baseline)?;
        }
        Ok(())
    }

    /// How far the baseline and the student stray on the held-out text, after the last block.
    pub fn divergences(&self, queue: &mut Queue, ends: &Trio<'_, Model>) -> Result<Kl> {
        let device = ends.teacher.device();
        let mut of_student = Divergence::default();
        let mut of_baseline = Divergence::default();
        for HeldOut { pack, baseline } in &self.held_out {
            for rows in pieces(pack.tokens.len(), COMPARED_ROWS) {
                let mut logits = |ends: &Model, stream: &Stream| {
                    let stream = copy(queue, rows_of(&stream.rows, rows.clone())?)?;
                    let normed = ends.final_norm().forward(queue, &stream)?;
                    let logits = ends.logits(queue, &normed, None, false)?;
                    Result::Ok(queue.download::<f32>(&logits)?)
                };
                let reference = logits(ends.teacher, &pack.teacher)?;
                // Only the divergence is used, for which any targets do.
                let targets = &pack.tokens[rows.clone()];
                of_student.add(
                    device,
                    [&logits(ends.student, &pack.student)?, &reference],
                    targets,
                )?;
                of_baseline.add(
                    device,
                    [&logits(ends.baseline, baseline)?, &reference],
                    targets,
                )?;
            }
        }
        Ok(Kl { before: of_baseline.kl(), after: of_student.kl() })
    }
}

fn embed(ends: &Model, queue: &mut Queue, sequences: &[Vec<u32>]) -> Result<Vec<Pack>> {
    let mut packs = Vec::new();
    for (index, sequences) in packs_of(ends.decoder(), sequences).into_iter().enumerate() {
        let batch = fresh_batch(ends, queue, sequences)?;
        let tokens = sequences.concat();
        let teacher = Stream::new(ends, queue, &batch, &tokens)?;
        let student = Stream::new(ends, queue, &batch, &tokens)?;
        packs.push(Pack { index, tokens, batch, teacher, student });
    }
    Ok(packs)
}

pub fn fresh_batch(model: &Model, queue: &mut Queue, sequences: &[Vec<u32>]) -> Result<FreshBatch> {
    let lens: Vec<_> = sequences.iter().map(Vec::len).collect();
    let longest = lens.iter().copied().max().unwrap_or(0);
    FreshBatch::new(model, queue, &lens, longest)
}

/// The sequences of each pack.
pub fn packs_of<'a>(decoder: &Decoder, mut rest: &'a [Vec<u32>]) -> Vec<&'a [Vec<u32>]> {
    let mut packs = Vec::new();
    while !rest.is_empty() {
        packs.extend(rest.split_off(..pack_len(decoder, rest)));
    }
    packs
}

/// How many of the next `sequences` make a pack. They all take the same LongRoPE factors.
fn pack_len(decoder: &Decoder, sequences: &[Vec<u32>]) -> usize {
    let is_long = |tokens: &[u32]| decoder.is_long(tokens.len());
    let mut rows = 0;
    for (count, tokens) in sequences.iter().enumerate() {
        if rows >= PACK_ROWS || is_long(tokens) != is_long(&sequences[0]) {
            return count;
        }
        rows += tokens.len();
    }
    sequences.len()
}

//! One sequence on its way through a decoder.

use candle_core::Tensor;

use super::Decoder;
use super::block::{Batch, Scratch};
use super::cache::Cache;
use crate::kernels::{Buffer, vector};
use crate::{Error, Result};

/// The most tokens that pass through the blocks together, which bounds the scratch memory.
const BATCH: usize = 256;
/// The most logits held at a time, unless one token has more.
const MAX_LOGITS: usize = 1 << 22;

/// The key-value cache and working memory of one sequence.
///
/// Buffers are reused, so feeding a token does not allocate. Results are the same for any number
/// of threads.
pub struct Session<'a> {
    decoder: &'a Decoder,
    capacity: usize,
    position: usize,
    caches: Vec<Cache>,
    scratch: Scratch,
    hidden: Buffer,
    angles: Buffer,
    normed: Buffer,
    logits: Buffer,
}

impl<'a> Session<'a> {
    /// An empty sequence with room for `capacity` tokens, at most the decoder's context length.
    pub fn new(decoder: &'a Decoder, capacity: usize) -> Result<Self> {
        let config = &decoder.config;
        if capacity > config.context_length {
            return Err(Error::ContextFull { tokens: capacity, limit: config.context_length });
        }
        let cache = |&window| Cache::new(config.heads, window, capacity, BATCH);
        let caches: std::result::Result<_, _> = config.windows.iter().map(cache).collect();
        Ok(Self {
            decoder,
            capacity,
            position: 0,
            caches: caches.map_err(|_| Error::OutOfMemory(capacity))?,
            scratch: Scratch::default(),
            hidden: Buffer::default(),
            angles: Buffer::default(),
            normed: Buffer::default(),
            logits: Buffer::default(),
        })
    }

    /// The number of tokens fed so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Starts a new sequence in the same memory.
    pub fn reset(&mut self) {
        self.position = 0;
        self.caches.iter_mut().for_each(Cache::clear);
    }

    /// Appends `tokens` and returns the logits of the token that follows the last.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.check(tokens)?;
        let (earlier, last) = tokens.split_at((tokens.len() - 1) / BATCH * BATCH);
        for batch in earlier.chunks(BATCH) {
            self.run_blocks(batch, batch.len())?;
        }
        self.run_blocks(last, last.len() - 1)?;
        Ok(self.run_head(last.len() - 1, 1)?)
    }

    /// Appends `tokens` and returns the logits after each, as a `[tokens, vocabulary]` tensor.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let mut all = Vec::new();
        self.feed_each(tokens, |_, logits| all.extend_from_slice(logits))?;
        let shape = (tokens.len(), self.decoder.vocabulary());
        Ok(Tensor::from_vec(all, shape, &candle_core::Device::Cpu)?)
    }

    /// Appends all of `tokens` but the last, and returns the negative log-likelihood, in nats,
    /// summed over all but the first.
    pub fn loss(&mut self, tokens: &[u32]) -> Result<f64> {
        if tokens.len() < 2 {
            return Err(Error::Argument("a loss needs at least two tokens"));
        }
        self.decoder.check_vocabulary(tokens)?;
        let (host, vocabulary) = (&self.decoder.host, self.decoder.vocabulary());
        let mut losses = vec![0.0; tokens.len() - 1];
        self.feed_each(&tokens[..losses.len()], |first, logits| {
            let rows = logits.chunks_exact_mut(vocabulary).zip(&tokens[first + 1..]);
            host.for_each(rows.zip(&mut losses[first..]), |((logits, &next), loss)| {
                *loss = vector::cross_entropy(host.arch, logits, next as usize).0;
            });
        })?;
        Ok(losses.iter().sum())
    }

    /// Hands `visit` every token's logits, some rows at a time, with the index of the first.
    fn feed_each(
        &mut self,
        tokens: &[u32],
        mut visit: impl FnMut(usize, &mut [f32]),
    ) -> Result<()> {
        self.check(tokens)?;
        let step = MAX_LOGITS.div_ceil(self.decoder.vocabulary());
        for (index, batch) in tokens.chunks(BATCH).enumerate() {
            self.run_blocks(batch, 0)?;
            for first in (0..batch.len()).step_by(step) {
                visit(index * BATCH + first, self.run_head(first, step.min(batch.len() - first))?);
            }
        }
        Ok(())
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let total = self.position + tokens.len();
        if tokens.is_empty() {
            return Err(Error::Argument("there are no tokens to feed"));
        }
        if total > self.capacity {
            return Err(Error::ContextFull { tokens: total, limit: self.capacity });
        }
        self.decoder.check_vocabulary(tokens)
    }

    /// Leaves the final hidden state of each token after the first `skip`.
    fn run_blocks(&mut self, tokens: &[u32], skip: usize) -> Result<()> {
        let _span = tracing::trace_span!("decoder", tokens = tokens.len()).entered();
        let Decoder { host, blocks, .. } = self.decoder;
        let start = self.position;
        let hidden = self.decoder.embed(tokens, &mut self.hidden)?;
        let angles = self.decoder.rotations(start, tokens.len(), &mut self.angles);
        for (index, (block, cache)) in blocks.iter().zip(&mut self.caches).enumerate() {
            let skip = if index + 1 == blocks.len() { skip } else { 0 };
            block.forward(
                host,
                Batch { start, angles, skip },
                hidden,
                cache,
                &mut self.scratch,
                None,
            )?;
        }
        self.position += tokens.len();
        Ok(())
    }

    /// The logits of `rows` tokens of the last batch, from its token `first` on.
    fn run_head(&mut self, first: usize, rows: usize) -> Result<&mut [f32]> {
        let width = self.decoder.config.hidden;
        let hidden = &self.hidden[first * width..][..rows * width];
        self.decoder.logits(hidden, &mut self.normed, &mut self.logits)
    }
}

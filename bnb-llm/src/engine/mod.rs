//! Steps any mix of sequences through a model.

mod boundaries;
mod cuts;
mod device_logits;
mod divergence;
mod feed;
pub(crate) mod head;
mod history;
mod pack;
mod predictions;
mod rescorer;
mod sampler;
mod sampling;
mod scored;
mod shortlist;

use std::sync::{Arc, Weak};

use bnb::{DType, Queue};

pub(crate) use self::boundaries::{BLOCK, Boundaries};
pub use self::divergence::Divergence;
pub use self::feed::{Feed, Logits};
use self::head::Head;
use self::history::History;
pub(crate) use self::history::is_same_lora;
use self::pack::{Pack, Piece};
use self::predictions::HeadOutput;
pub use self::predictions::{Prediction, Predictions};
use self::rescorer::Rescorer;
pub use self::sampler::Sampler;
pub(crate) use self::sampler::{exp, penalized};
pub use self::sampling::{Sampling, SamplingChanges};
pub use self::scored::{Alternative, Scored};
use crate::cache::{Cache, CacheShape, layer_dtypes};
use crate::model::row_floats;
use crate::{CacheOptions, Error, Lora, Model, Result, memory};

/// The most chunks that go through the layers together, which bounds the working memory.
const PASS_CHUNKS: usize = 2;
/// The most logits on the device at a time.
const MAX_LOGITS: usize = 1 << 22;

/// Takes a step's logits, some rows at a time.
type Visit<'a> = &'a mut dyn FnMut(&mut Queue, HeadOutput<'_>) -> Result<()>;

/// A model with the cache and working memory of some sequences.
///
/// A sequence gets the logits that it would get alone, within the bound of the model's precision.
/// Each has its own adapter, or none. Decoding reuses all memory, and waits for the device once a step.
///
/// A model with LongRoPE has short factors until a sequence passes its original length. The step
/// that passes it reads the whole sequence again with the long ones, as transformers' `generate`
/// does.
///
/// ```
/// use bnb::{Device, checkpoint::Checkpoint};
/// use bnb_llm::{CacheOptions, Engine, Feed, Model, ModelOptions, Sampler};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/llama-nf4")?;
/// let model = Model::load(&checkpoint, &Device::cpu(), &ModelOptions::default())?;
/// let mut engine = Engine::new(&model, &CacheOptions::new(32).with_sequences(2))?;
/// let token = Sampler::greedy().sample(engine.step(&[Feed::new(0, &[256, 39, 72])])?)?;
///
/// // One sequence decodes while the other reads its prompt.
/// let logits = engine.step(&[Feed::new(0, &[token]), Feed::new(1, &[256, 80])])?;
/// assert_eq!(logits.len(), 2 * model.vocabulary());
/// assert_eq!(engine.lengths(), [4, 2]);
/// # Ok::<(), bnb_llm::Error>(())
/// ```
pub struct Engine {
    model: Model,
    /// The adapters whose keys and values are known to fit the types of the cache's layers.
    fitting_loras: Vec<Weak<Lora>>,
    queue: Queue,
    options: CacheOptions,
    cache: Cache,
    histories: Vec<History>,
    head: Head,
    pack: Pack,
    predictions: Predictions,
}

/// Makes a cache, and reserves the working memory of a pass beside it.
fn claim_cache(
    model: &Model,
    queue: &mut Queue,
    options: &CacheOptions,
    dtypes: &[DType],
) -> Result<Cache> {
    let decoder = model.decoder();
    let CacheOptions { context, sequences, .. } = *options;
    let most_rows = model.chunk() * sequences.min(PASS_CHUNKS);
    let shape = CacheShape { options: *options, chunk: model.chunk() };
    let rows = most_rows.min(context.saturating_mul(sequences));
    let logits = (rows * decoder.vocab_size).min(MAX_LOGITS + decoder.vocab_size);
    let working = size_of::<f32>() * (2 * rows * row_floats(decoder) + logits);
    let bytes = shape.bytes(decoder, dtypes).saturating_add(working);
    let wider = dtypes.iter().filter(|&&dtype| dtype != options.dtype).count();
    if wider > 0 {
        tracing::info!(
            "The cache of {wider} of {} layers is f32, since their keys or values could leave the \
             range of f16.",
            dtypes.len()
        );
    }
    let what = || match sequences {
        1 => format!("a context of {context} tokens"),
        _ => format!("{sequences} contexts of {context} tokens"),
    };
    memory::claim(model.device(), bytes, what, || {
        queue.reserve(working)?;
        Cache::new(model.device(), decoder, &shape, dtypes)
    })
}

impl Engine {
    /// Empty sequences. It fails now if they could not all be filled.
    pub fn new(model: &Model, options: &CacheOptions) -> Result<Self> {
        let CacheOptions { context, sequences, dtype } = *options;
        if context > model.context_length() {
            return Err(Error::ContextFull { tokens: context, limit: model.context_length() });
        }
        if !(1..=1 << 16).contains(&sequences) {
            return Err(Error::Argument("there must be from 1 to 65536 sequences"));
        }
        let mut queue = model.device().queue();
        let dtypes = layer_dtypes(model, None, dtype)?;
        let cache = claim_cache(model, &mut queue, options, &dtypes)?;
        Ok(Self {
            model: model.clone(),
            fitting_loras: Vec::new(),
            queue,
            options: *options,
            cache,
            histories: (0..sequences).map(|_| History::new(context)).collect(),
            head: Head::new(model, MAX_LOGITS),
            pack: Pack::default(),
            predictions: Predictions::new(model),
        })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// [Gives](Self::set_sequence_lora) every sequence this adapter, or none.
    pub fn set_lora(&mut self, lora: Option<Arc<Lora>>) {
        for history in &mut self.histories {
            history.set_lora(lora.clone());
        }
    }

    /// Gives one sequence this adapter, or none.
    ///
    /// An adapter changes what tokens leave in the cache. So if the sequence holds tokens that were
    /// read with another, its next step reads them again.
    pub fn set_sequence_lora(&mut self, sequence: usize, lora: Option<Arc<Lora>>) {
        if let Some(history) = self.histories.get_mut(sequence) {
            history.set_lora(lora);
        }
    }

    /// Says whether a sequence takes the shortcuts that are meant for answers. At first none does.
    ///
    /// They are [byte products](crate::ModelOptions::fastest_answers) and the
    /// [screened head](crate::HeadFormat::Screened), as far as the model was loaded with them. Tokens
    /// that were read the other way are read again in the sequence's next step.
    pub fn set_shortcuts(&mut self, sequence: usize, takes_shortcuts: bool) {
        if let Some(history) = self.histories.get_mut(sequence) {
            history.set_shortcuts(takes_shortcuts && self.model.has_shortcuts());
        }
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.options.context
    }

    /// How many tokens each sequence holds.
    pub fn lengths(&self) -> &[usize] {
        self.cache.lengths()
    }

    /// Forgets all but the first `len` tokens of a sequence, and returns how many are left.
    ///
    /// Those are as many as are [resumable](Self::resumable), which may be fewer.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        let Some(history) = self.histories.get_mut(sequence) else { return 0 };
        let kept = self.cache.start_from(&self.queue, sequence, sequence, len);
        history.truncate(kept);
        kept
    }

    /// The most of a sequence's first `len` tokens from which it can go on.
    ///
    /// That is 0 if a sliding window has moved too far past them, or if there is no such sequence.
    /// A model with recurrent layers can go on only from its end, or from a
    /// [state that it has kept](Self::keep_state).
    pub fn resumable(&self, sequence: usize, len: usize) -> usize {
        if sequence < self.histories.len() { self.cache.resumable(sequence, len) } else { 0 }
    }

    /// Lets a model with recurrent layers come back later to the tokens that a sequence holds now.
    ///
    /// A sequence keeps three such states at most, and none while memory is short. Other models can
    /// go back to any token, and for them this does nothing.
    pub fn keep_state(&mut self, sequence: usize) -> Result<()> {
        if sequence >= self.histories.len() {
            return Err(Error::Argument("there is no such sequence"));
        }
        match self.cache.keep_state(self.model.device(), &self.queue, sequence) {
            Err(error) if error.is_out_of_memory() => Ok(()),
            outcome => outcome,
        }
    }

    /// Makes `target` hold the first `len` tokens of `source`, without reading them.
    ///
    /// It returns how many it then holds: as many as are [resumable](Self::resumable), or 0 if the
    /// two have different adapters or shortcuts.
    pub fn share(&mut self, source: usize, target: usize, len: usize) -> usize {
        if source == target {
            return self.truncate(target, len);
        }
        match self.histories.get_disjoint_mut([source, target]) {
            Ok([lender, borrower]) if lender.can_lend_to(borrower) => {
                let shared = self.cache.start_from(&self.queue, source, target, len);
                borrower.borrow_from(lender, shared);
                shared
            }
            _ => self.truncate(target, 0),
        }
    }

    /// Appends each feed's tokens, and returns the rows of logits that they ask for, in order.
    ///
    /// A feed that is refused leaves every sequence as it was.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<&[f32]> {
        self.predict(feeds)?.corrected_logits()
    }

    /// The same, for a caller that wants tokens and not logits.
    ///
    /// A screened head then leaves it to the [`Sampler`] which tokens to score again, so that its
    /// biases and penalties count in that choice.
    pub fn predict(&mut self, feeds: &[Feed<'_>]) -> Result<&mut Predictions> {
        self.check(feeds)?;
        self.predictions.clear(feeds.iter().map(Feed::rows_of_logits).sum())?;
        let mut predictions = std::mem::take(&mut self.predictions);
        let result = self.run(feeds, &mut |queue, output| predictions.put(queue, output));
        self.predictions = predictions;
        result.map(|()| &mut self.predictions)
    }

    /// What the latest step predicted.
    pub(crate) fn predictions(&mut self) -> &mut Predictions {
        &mut self.predictions
    }

    /// Appends all of `tokens` but the last, and returns the negative log-likelihood, in nats, of
    /// each but the first. No logits leave the device.
    pub fn score(&mut self, sequence: usize, tokens: &[u32]) -> Result<Vec<f32>> {
        let targets = tokens.get(1..).filter(|targets| !targets.is_empty());
        let targets = targets.ok_or(Error::Argument("a loss needs at least two tokens"))?;
        // The last token is not fed, but it counts for LongRoPE, as in transformers and in training.
        let total_len = self.lengths().get(sequence).map_or(0, |held| held + tokens.len());
        let feed = Feed::new(sequence, &tokens[..targets.len()]);
        let feed = [feed.with_logits(Logits::All).with_total_len(total_len)];
        self.model.check_tokens(targets)?;
        self.check(&feed)?;

        let model = self.model.clone();
        let mut losses = self.queue.floats([targets.len(), 1])?;
        let mut rescorer = None;
        self.run(&feed, &mut |queue, HeadOutput { mut logits, first, screened_input }| {
            if let Some(normed) = screened_input {
                let rescorer = rescorer.get_or_insert_with(|| Rescorer::new(&model));
                rescorer.correct_rows(normed, logits.view_mut().into_slice()?)?;
            }
            let rows = first..first + logits.rows();
            let own_losses = losses.view_mut().slice(rows.clone())?;
            head::cross_entropy(&model, queue, &mut logits, &targets[rows], None, own_losses)
        })?;
        let losses = self.queue.download(&losses)?;
        if head::all_finite(&losses) { Ok(losses) } else { Err(Error::NotFinite) }
    }

    fn check(&self, feeds: &[Feed<'_>]) -> Result<()> {
        for (index, feed) in feeds.iter().enumerate() {
            let Some(held) = self.lengths().get(feed.sequence) else {
                return Err(Error::Argument("there is no such sequence"));
            };
            if feeds[..index].iter().any(|earlier| earlier.sequence == feed.sequence) {
                return Err(Error::Argument("a step has two feeds for one sequence"));
            }
            if feed.tokens.is_empty() {
                return Err(Error::Argument("there are no tokens to feed"));
            }
            let tokens = held + feed.tokens.len();
            if tokens > self.context() {
                return Err(Error::ContextFull { tokens, limit: self.context() });
            }
            self.model.check_tokens(feed.tokens)?;
        }
        Ok(())
    }

    /// Brings the cache up to date for `feeds`, and reads them.
    fn run(&mut self, feeds: &[Feed<'_>], visit: Visit<'_>) -> Result<()> {
        for feed in feeds {
            self.fit_cache_to_lora(feed.sequence)?;
        }
        for feed in feeds {
            let decoder = self.model.decoder();
            let history = &mut self.histories[feed.sequence];
            let total_len = feed.total_len.max(history.tokens.len() + feed.tokens.len());
            let changes_factors = decoder.is_long(total_len) != decoder.is_long(history.total_len);
            history.total_len = total_len;
            if changes_factors || history.is_stale {
                let tokens = history.tokens.clone();
                self.refill(Feed::new(feed.sequence, &tokens).with_cuts(feed.cuts))?;
            }
        }
        self.read(feeds, visit)
    }

    /// Gives `f32` to any further layers that a sequence's adapter takes outside the range of `f16`.
    fn fit_cache_to_lora(&mut self, sequence: usize) -> Result<()> {
        let Some(lora) = &self.histories[sequence].lora else { return Ok(()) };
        let adapter = Arc::downgrade(lora);
        let is_known = self.fitting_loras.iter().any(|known| known.ptr_eq(&adapter));
        if is_known || self.options.dtype != DType::F16 {
            return Ok(());
        }
        let mut dtypes = layer_dtypes(&self.model, Some(lora), DType::F16)?;
        for (needed, &present) in dtypes.iter_mut().zip(self.cache.dtypes()) {
            if present == DType::F32 {
                *needed = present;
            }
        }
        if self.cache.dtypes() != dtypes {
            self.replace_cache(&dtypes)?;
        }
        self.fitting_loras.retain(|known| known.strong_count() > 0);
        self.fitting_loras.push(adapter);
        Ok(())
    }

    /// Makes a cache whose layers have `dtypes`, and reads every sequence into it.
    fn replace_cache(&mut self, dtypes: &[DType]) -> Result<()> {
        self.cache = claim_cache(&self.model, &mut self.queue, &self.options, dtypes)?;
        // Should a read fail, no history may claim tokens that the new cache lacks.
        let held: Vec<_> = self.histories.iter().map(|history| history.tokens.clone()).collect();
        self.histories.iter_mut().for_each(|history| history.truncate(0));
        for (sequence, tokens) in held.iter().enumerate() {
            self.refill(Feed::new(sequence, tokens))?;
        }
        Ok(())
    }

    /// Replaces all that a sequence holds by the feed's tokens.
    fn refill(&mut self, feed: Feed<'_>) -> Result<()> {
        self.truncate(feed.sequence, 0);
        self.read(&[feed.with_logits(Logits::None)], &mut |_, _| Ok(()))
    }

    /// Packs the feeds into passes. A feed is cut in the same places whatever the others are.
    fn read(&mut self, feeds: &[Feed<'_>], visit: Visit<'_>) -> Result<()> {
        let chunk_len = self.model.chunk();
        let mut rows_of_logits = 0;
        self.pack.clear();
        for feed in feeds {
            let held = self.lengths()[feed.sequence];
            let end = held + feed.tokens.len();
            for chunk_start in (held..end).step_by(chunk_len) {
                let chunk = chunk_start..end.min(chunk_start + chunk_len);
                if !self.can_join_pack(feed.sequence, chunk.len()) {
                    rows_of_logits += self.run_pack(rows_of_logits, visit)?;
                }
                for positions in feed.pieces(chunk, self.model.shares_outliers()) {
                    let piece = Piece {
                        sequence: feed.sequence,
                        start: positions.start,
                        rows: positions.len(),
                        wanted: feed.wanted(positions.len(), positions.end == end),
                    };
                    let tokens = &feed.tokens[positions.start - held..positions.end - held];
                    self.pack.push(piece, tokens, self.histories[feed.sequence].lora.clone());
                }
            }
        }
        self.run_pack(rows_of_logits, visit).map(drop)
    }

    /// A pass has one chunk of each sequence, one kind of LongRoPE factors and one precision.
    fn can_join_pack(&self, sequence: usize, rows: usize) -> bool {
        let Some(last) = self.pack.pieces().last() else { return true };
        let is_long = |index: usize| self.model.decoder().is_long(self.histories[index].total_len);
        last.sequence != sequence
            && is_long(last.sequence) == is_long(sequence)
            && self.histories[last.sequence].takes_shortcuts
                == self.histories[sequence].takes_shortcuts
            && self.pack.rows() + rows <= PASS_CHUNKS * self.model.chunk()
    }

    /// Runs and empties the pack, and returns how many rows of logits it gave. The step has given
    /// `earlier_rows` before.
    fn run_pack(&mut self, earlier_rows: usize, visit: Visit<'_>) -> Result<usize> {
        let Self { model, queue, cache, histories, head, pack, .. } = self;
        let Some(first) = pack.pieces().first() else { return Ok(0) };
        let History { total_len, takes_shortcuts, .. } = histories[first.sequence];
        for (piece, tokens) in pack.iter() {
            histories[piece.sequence].tokens.extend(tokens);
            cache.grow(queue, piece.sequence, piece.rows)?;
        }

        let mut rows_of_logits = 0;
        let precision = model.precision(takes_shortcuts);
        if let Some(normed) = pack.run(model, queue, cache, total_len, precision)? {
            head.takes_shortcuts = takes_shortcuts;
            let counts = pack.pieces().iter().map(|piece| piece.wanted);
            head.run(model, queue, &normed, counts, |queue, logits, rows| {
                let mut screened_input = None;
                if takes_shortcuts && model.has_screened_head() {
                    let values = rows.start * normed.width()..rows.end * normed.width();
                    screened_input = Some(normed.view().slice(values)?.as_slice()?);
                }
                let first = earlier_rows + rows.start;
                visit(queue, HeadOutput { logits, first, screened_input })
            })?;
            rows_of_logits = normed.rows();
        }
        pack.clear();
        Ok(rows_of_logits)
    }
}

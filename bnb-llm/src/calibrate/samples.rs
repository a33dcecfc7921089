//! The text that calibration reads: what the model writes itself, and any of the user's.

use bnb::DType;
use bnb::convert::Work;
use bnb_core::Random;

use crate::cache::{CacheShape, layer_dtypes};
use crate::text::{Chat, Tokenizer};
use crate::train::{Data, LongRecords};
use crate::{CacheOptions, Engine, Error, Feed, LanguageModel, Result, Sampler};

/// The most tokens in a sequence.
pub const LENGTH: usize = 256;
const HELD_OUT_TOKENS: usize = 1024;
/// More sequences than this in one batch gain no speed.
const MAX_BATCH_SIZE: usize = 128;
/// Sequences are sampled in one batch unless their cache would be larger than this.
const MAX_CACHE_BYTES: usize = 1 << 30;
const FILE: &str = "samples";
/// Marks where the user's words go in a chat template. Unicode never assigns it.
const PLACEHOLDER: &str = "\u{10fffe}";

/// How the sequences start, in turn, and their lengths. Most are short, because many subjects teach
/// more than long texts on a few.
const TURNS: [(Start, usize); 11] = [
    (Start::RandomToken, 64),
    (Start::Words, 64),
    (Start::Chat, 128),
    (Start::RandomToken, 64),
    (Start::Words, 64),
    (Start::RandomToken, 64),
    (Start::Words, 64),
    (Start::Chat, 128),
    (Start::RandomToken, 64),
    (Start::Words, 64),
    (Start::RandomToken, LENGTH),
];

/// From a random token alone, a model that was tuned for chat seldom writes such text.
const OPENINGS: [&str; 32] = [
    "import",
    "In 19",
    "#include <",
    "The history of",
    "class",
    "\"I never",
    "function",
    "Abstract\n\nWe",
    "    def",
    "He was born in",
    "<div class=\"",
    "Section 3. The",
    "package",
    "According to",
    "#",
    "The album",
    "\"\"\"",
    "The city of",
    "/*",
    "She is best known for",
    "This Agreement",
    "During the war,",
    "SELECT",
    "The species",
    "Let $",
    "The film",
    "Copyright",
    "In the 20",
    "Chapter 1\n\n",
    "On Tuesday,",
    "You may not",
    "The Battle of",
];

#[derive(Clone, Copy)]
enum Start {
    RandomToken,
    /// The next of the [`OPENINGS`].
    Words,
    /// The start of a user's turn, or a random token in a model with no chat template.
    Chat,
}

/// Sequences of tokens.
pub struct Samples {
    /// What calibration learns from.
    pub taught: Vec<Vec<u32>>,
    /// What its result is measured on.
    pub held_out: Vec<Vec<u32>>,
}

/// A sequence that the model is writing.
struct Draft {
    tokens: Vec<u32>,
    /// How many tokens it will have.
    length: usize,
    sampler: Sampler,
    /// Why the last token could not be drawn. Threads leave it here for their caller.
    failure: Option<Error>,
}

impl Samples {
    /// What an interrupted run saved, if anything.
    pub fn load(work: &Work) -> Option<Self> {
        let (taught_count, sequences) = work.load::<i32>(FILE)?;
        let mut taught: Vec<_> = sequences.into_iter().map(bytemuck::cast_vec).collect();
        let held_out = taught.split_off(taught_count.min(taught.len()));
        Some(Self { taught, held_out })
    }

    pub fn save(&self, work: &Work) -> Result<()> {
        let all: Vec<_> = self.taught.iter().chain(&self.held_out).collect();
        let lens: Vec<_> = all.iter().map(|tokens| tokens.len()).collect();
        let fetch = |index: usize| Ok(bytemuck::cast_slice(all[index]).to_vec());
        Ok(work.save::<i32>(FILE, self.taught.len(), &lens, fetch)?)
    }

    /// Has `llm` write about `tokens` tokens, and some more to hold out.
    pub fn write(
        llm: &LanguageModel,
        tokens: usize,
        seed: u64,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let mut starter = Starter { llm, random: Random::new(seed), turn: 0, opening: 0 };
        // The held-out text comes first, so that it is the same for any number of tokens.
        let mut held_out = starter.drafts(HELD_OUT_TOKENS)?;
        let mut taught = starter.drafts(tokens)?;

        let mut drafts: Vec<_> = held_out.iter_mut().chain(&mut taught).collect();
        drafts.sort_by_key(|draft| draft.length);
        let total = drafts.iter().map(|draft| draft.length - draft.tokens.len()).sum();
        let mut done = 0;
        for drafts in drafts.chunk_by_mut(|one, other| one.length == other.length) {
            finish(llm, drafts, &mut |more| {
                done += more;
                progress(done, total);
            })?;
        }
        let tokens_of = |drafts: Vec<Draft>| drafts.into_iter().map(|own| own.tokens).collect();
        Ok(Self { taught: tokens_of(taught), held_out: tokens_of(held_out) })
    }
}

/// Writes `drafts` of one length to their end, and tells `advance` of the tokens that it adds.
fn finish(
    llm: &LanguageModel,
    drafts: &mut [&mut Draft],
    advance: &mut dyn FnMut(usize),
) -> Result<()> {
    let model = &llm.model;
    let cache = CacheOptions::new(drafts[0].length).with_dtype(DType::F16);
    let dtypes = layer_dtypes(model, None, cache.dtype)?;
    let shape = CacheShape { options: cache, chunk: model.chunk() };
    let fitting = MAX_CACHE_BYTES / shape.bytes(model.decoder(), &dtypes);
    // Batches of equal size, and as few as fit.
    let batches = drafts.len().div_ceil(fitting.clamp(1, MAX_BATCH_SIZE));
    let batch_size = drafts.len().div_ceil(batches);
    let mut engine = llm.engine(&cache.with_sequences(batch_size))?;
    for batch in drafts.chunks_mut(batch_size) {
        for sequence in 0..batch_size {
            engine.truncate(sequence, 0);
        }
        while batch.iter().any(|draft| draft.is_unfinished()) {
            advance(add_a_token(llm, &mut engine, batch)?);
        }
    }
    Ok(())
}

/// Draws one more token for each unfinished draft in `batch`, and returns how many those were.
fn add_a_token(
    llm: &LanguageModel,
    engine: &mut Engine,
    batch: &mut [&mut Draft],
) -> Result<usize> {
    let mut feeds = Vec::new();
    for (sequence, draft) in batch.iter().enumerate() {
        if draft.is_unfinished() {
            let cached = engine.lengths()[sequence];
            feeds.push(Feed::new(sequence, &draft.tokens[cached..]));
        }
    }
    let count = feeds.len();
    let logits = engine.step(&feeds)?.chunks(llm.model.vocabulary());
    let unfinished: Vec<_> = batch.iter_mut().filter(|draft| draft.is_unfinished()).collect();
    llm.model.device().executor().for_each(
        unfinished.into_iter().zip(logits),
        |(draft, logits)| match draft.sampler.sample(logits) {
            Ok(token) => draft.tokens.push(token),
            Err(error) => draft.failure = Some(error),
        },
    );
    match batch.iter_mut().find_map(|draft| draft.failure.take()) {
        Some(error) => Err(error),
        None => Ok(count),
    }
}

impl Draft {
    fn is_unfinished(&self) -> bool {
        self.tokens.len() < self.length
    }
}

/// Starts sequences, by the [`TURNS`].
struct Starter<'a> {
    llm: &'a LanguageModel,
    random: Random,
    /// How many sequences it has started, and how many of those with words.
    turn: usize,
    opening: usize,
}

impl Starter<'_> {
    /// The next drafts, whose lengths come to at least `tokens`.
    fn drafts(&mut self, tokens: usize) -> Result<Vec<Draft>> {
        let longest = LENGTH.min(self.llm.model.context_length());
        let mut drafts = Vec::new();
        let mut total = 0;
        while total < tokens {
            let (start, length) = TURNS[self.turn % TURNS.len()];
            self.turn += 1;
            let mut tokens = self.first_tokens(start)?;
            // A long system prompt must leave room for what the model writes.
            let length = if 2 * tokens.len() > length { longest } else { length.min(longest) };
            tokens.truncate(length.div_ceil(2));
            let sampler = Sampler::random(1.0, 1.0, self.random.bits())?;
            drafts.push(Draft { tokens, length, sampler, failure: None });
            total += length;
        }
        Ok(drafts)
    }

    fn first_tokens(&mut self, start: Start) -> Result<Vec<u32>> {
        let tokenizer = &self.llm.tokenizer;
        let vocabulary = self.llm.model.vocabulary();
        let ordinary_tokens = tokenizer.ordinary_tokens().clamp(1, vocabulary);
        let random_token = (self.random.bits() % ordinary_tokens as u64) as u32;
        let turn = self.llm.chat.prompt(None, PLACEHOLDER).ok().flatten();
        let around_message = turn.as_ref().and_then(|turn| turn.split_once(PLACEHOLDER));
        let mut tokens = match (start, around_message) {
            (Start::Words, _) => {
                let words = OPENINGS[self.opening % OPENINGS.len()];
                self.opening += 1;
                tokenizer.encode(words, true)?
            }
            (Start::Chat, Some((before_message, _))) => tokenizer.encode(before_message, false)?,
            _ => {
                let mut tokens = tokenizer.encode("", true)?;
                tokens.push(random_token);
                tokens
            }
        };
        tokens.retain(|&token| (token as usize) < vocabulary);
        if tokens.is_empty() {
            tokens.push(random_token);
        }
        Ok(tokens)
    }
}

/// About `tokens` tokens from all over `data`, in sequences of at most `length`.
pub fn choose(
    data: Data,
    tokenizer: &Tokenizer,
    chat: &Chat,
    length: usize,
    tokens: usize,
    seed: u64,
) -> Result<Vec<Vec<u32>>> {
    let path = data.path().display().to_string();
    let data = data.tokenize(tokenizer, chat, &mut |_, _| {})?;
    let mut examples = data.examples(length, LongRecords::Cut)?.examples;
    let total: usize = examples.iter().map(|example| example.tokens.len()).sum();
    if total < LENGTH {
        return Err(Error::Data(format!(
            "{path} has {total} tokens, too few to calibrate on; it needs {LENGTH}"
        )));
    }
    let mut random = Random::new(seed);
    examples.sort_by_cached_key(|_| random.bits());
    let mut chosen = Vec::new();
    let mut taken = 0;
    for example in examples {
        if taken >= tokens {
            break;
        }
        taken += example.tokens.len();
        chosen.push(example.tokens);
    }
    Ok(chosen)
}

//! `bnb generate`: streams a model's answer.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bnb_candle::{Sampler, Session};
use serde::Serialize;

use crate::chat::Chat;
use crate::language_model::{LanguageModel, ModelArgs};
use crate::options::{Shared, WrongUsage};
use crate::text_stream::TextStream;
use crate::{output, progress};

/// Prompt tokens per step of the progress bar.
const PROMPT_STEP: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The question, or with --raw the text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// A system message for the chat template
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Stop after this many new tokens
    #[arg(long, value_name = "N", default_value = "512")]
    max_tokens: NonZeroUsize,
    /// Above 0, draw tokens at random; 0 always takes the likeliest
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = temperature)]
    temperature: f32,
    /// Draw only from the likeliest tokens whose probabilities add up to P [default: 1]
    #[arg(long, value_name = "P", value_parser = top_p, requires = "temperature")]
    top_p: Option<f32>,
    /// The seed of the draws [default: 0]
    #[arg(long, value_name = "S", requires = "temperature")]
    seed: Option<u64>,
}

fn temperature(text: &str) -> Result<f32> {
    let temperature = text.parse()?;
    Sampler::random(temperature, 1.0, 0)?;
    Ok(temperature)
}

fn top_p(text: &str) -> Result<f32> {
    let top_p = text.parse()?;
    Sampler::random(1.0, top_p, 0)?;
    Ok(top_p)
}

#[derive(Serialize)]
struct Report {
    text: String,
    prompt_tokens: usize,
    tokens: usize,
    stop: Stop,
    prompt_tokens_per_second: f64,
    /// 0 for an answer of one token, which comes with the prompt.
    tokens_per_second: f64,
    device: String,
}

/// Why an answer ended.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Stop {
    EndToken,
    MaxTokens,
    ContextFull,
}

pub fn run(args: Args, shared: &Shared) -> Result<()> {
    if args.temperature == 0.0 && (args.top_p.is_some() || args.seed.is_some()) {
        bail!(WrongUsage("--top-p and --seed need a --temperature above 0"));
    }
    let model = args.model.load(shared)?;
    let chat = Chat::read(&model.folder)?;
    let prompt = prompt(&args, &model, &chat)?;
    let end_tokens = chat.end_tokens(&model.tokenizer);
    if shared.json {
        return output::json(&answer(&args, &model, &prompt, &end_tokens, |_| Ok(()))?);
    }
    let report = answer(&args, &model, &prompt, &end_tokens, |piece| output::text(piece))?;
    output::line("")?;
    let ending = match report.stop {
        Stop::EndToken => "",
        Stop::MaxTokens => " (stopped by --max-tokens)",
        Stop::ContextFull => " (stopped by the end of the context)",
    };
    output::note(format_args!(
        "Read {} tokens at {:.1}/s and wrote {} at {:.1}/s{ending} on {}",
        report.prompt_tokens,
        report.prompt_tokens_per_second,
        report.tokens,
        report.tokens_per_second,
        report.device,
    ));
    Ok(())
}

struct Prompt {
    tokens: Vec<u32>,
    /// Whether the answer continues the prompt's text, rather than opening a turn of its own.
    is_raw: bool,
}

fn prompt(args: &Args, model: &LanguageModel, chat: &Chat) -> Result<Prompt> {
    let templated =
        if args.raw { None } else { chat.prompt(args.system.as_deref(), &args.prompt)? };
    let is_raw = templated.is_none();
    if is_raw && args.system.is_some() {
        bail!("--system needs a chat template, and the model has none");
    }
    if is_raw && !args.raw {
        output::note("The model has no chat template, so it continues the prompt as with --raw.");
    }
    // A template writes the special tokens itself.
    let tokens = model.tokenizer.encode(templated.as_ref().unwrap_or(&args.prompt), is_raw)?;
    let (count, limit) = (tokens.len(), model.decoder.context_length());
    ensure!(count > 0, "the prompt is empty");
    ensure!(
        count < limit,
        "the prompt has {count} tokens, which leaves no room in the model's context of {limit}"
    );
    Ok(Prompt { tokens, is_raw })
}

fn answer(
    args: &Args,
    model: &LanguageModel,
    prompt: &Prompt,
    end_tokens: &[u32],
    show: impl Fn(&str) -> Result<()>,
) -> Result<Report> {
    let limit = args.max_tokens.get().min(model.decoder.context_length() - prompt.tokens.len());
    let mut session = Session::new(&model.decoder, prompt.tokens.len() + limit)?;
    let mut sampler =
        Sampler::random(args.temperature, args.top_p.unwrap_or(1.0), args.seed.unwrap_or(0))?;
    let before = if prompt.is_raw { prompt.tokens.as_slice() } else { &[] };
    let mut stream = TextStream::new(&model.tokenizer, before);

    let started = Instant::now();
    let mut token = sampler.sample(read_prompt(&mut session, &prompt.tokens)?)?;
    let prompt_time = started.elapsed();

    let (mut text, mut tokens) = (String::new(), 1);
    let mut emit = |piece: String| {
        text.push_str(&piece);
        show(&piece)
    };
    let stop = loop {
        if end_tokens.contains(&token) {
            break Stop::EndToken;
        }
        emit(stream.push(token)?)?;
        if tokens == limit {
            break if limit == args.max_tokens.get() { Stop::MaxTokens } else { Stop::ContextFull };
        }
        token = sampler.sample(session.feed(&[token])?)?;
        tokens += 1;
    };
    let answer_time = started.elapsed() - prompt_time;
    emit(stream.held_back()?)?;
    Ok(Report {
        text,
        prompt_tokens: prompt.tokens.len(),
        tokens,
        stop,
        prompt_tokens_per_second: rate(prompt.tokens.len(), prompt_time),
        tokens_per_second: rate(tokens - 1, answer_time),
        device: model.device.description(),
    })
}

fn read_prompt<'a>(session: &'a mut Session, tokens: &[u32]) -> Result<&'a [f32]> {
    let (earlier, last) = tokens.split_at((tokens.len() - 1) / PROMPT_STEP * PROMPT_STEP);
    let bar = progress::steps("Reading the prompt", tokens.len() as u64);
    for step in earlier.chunks(PROMPT_STEP) {
        session.feed(step)?;
        bar.inc(step.len() as u64);
    }
    Ok(session.feed(last)?)
}

fn rate(tokens: usize, time: Duration) -> f64 {
    tokens as f64 / time.as_secs_f64().max(1e-9)
}

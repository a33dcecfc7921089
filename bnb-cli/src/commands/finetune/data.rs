//! Reads the training file, and cuts it into examples.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bnb::checkpoint::read_text;
use serde_json::{Value, json};

use crate::chat::Chat;
use crate::tokenizer::Tokenizer;
use crate::{output, progress};

/// Plain text is tokenized in pieces of about this many bytes, which bounds the memory it takes.
const PIECE_BYTES: usize = 1 << 16;
/// Stands in for an answer, to find where a template puts it. Unicode never assigns it.
const PLACEHOLDER: &str = "\u{10fffe}";
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

/// Tokens that are read as one sequence.
pub struct Example {
    pub tokens: Vec<u32>,
    /// Whether predicting each token counts towards the loss.
    pub counted: Vec<bool>,
}

impl Example {
    fn fully_counted(tokens: Vec<u32>) -> Self {
        Self { counted: vec![true; tokens.len()], tokens }
    }

    /// How many predictions count. Nothing predicts the first token.
    pub fn targets(&self) -> usize {
        self.counted.iter().skip(1).filter(|&&counted| counted).count()
    }

    fn windows(&self, context: usize) -> impl Iterator<Item = Self> {
        let windows = self.tokens.chunks(context).zip(self.counted.chunks(context));
        windows
            .map(|(tokens, counted)| Self { tokens: tokens.into(), counted: counted.into() })
            .filter(|window| window.targets() > 0)
    }
}

/// The training file, checked but not yet tokenized.
pub struct Data {
    path: PathBuf,
    contents: Contents,
}

enum Contents {
    Plain(String),
    /// Each with the number of its line.
    Records(Vec<(usize, Record)>),
}

enum Record {
    Text(String),
    Conversation { messages: Vec<Value>, tools: Value },
}

impl Data {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        // Files that were joined keep a byte-order mark at the start of each part.
        let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}'));
        let lines = (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty());
        let has_json_name = path.extension().is_some_and(|extension| {
            ["jsonl", "ndjson", "json"].iter().any(|json| extension.eq_ignore_ascii_case(json))
        });
        // Two lines, so that a bad first one does not turn all the records into plain text.
        let starts_as_json = lines.clone().take(2).any(|(_, line)| {
            serde_json::from_str::<Value>(line).is_ok_and(|value| value.is_object())
        });
        let contents = if has_json_name || starts_as_json {
            let parse = |(number, line)| {
                Ok((number, Record::parse(line).with_context(|| place(path, number))?))
            };
            Contents::Records(lines.map(parse).collect::<Result<_>>()?)
        } else {
            Contents::Plain(text)
        };
        Ok(Self { path: path.to_owned(), contents })
    }

    /// Short windows of running text train fastest, while a record should stay whole.
    pub fn default_context(&self) -> usize {
        match self.contents {
            Contents::Plain(_) => 256,
            Contents::Records(_) => 1024,
        }
    }

    /// Examples of at most `context` tokens, each with something to predict.
    pub fn examples(
        self,
        tokenizer: &Tokenizer,
        chat: &Chat,
        context: usize,
    ) -> Result<Vec<Example>> {
        let mut examples = Vec::new();
        match &self.contents {
            Contents::Plain(text) => {
                let tokens = tokenize_in_pieces(text, tokenizer)?;
                examples.extend(Example::fully_counted(tokens).windows(context));
                // A whole step on the few tokens left over would be mostly noise.
                if examples.len() > 1 {
                    examples.pop_if(|last| last.tokens.len() < context / 2);
                }
            }
            Contents::Records(records) => {
                let (bar, mut cut) = (progress::steps("Tokenizing", records.len() as u64), 0);
                for (number, record) in bar.wrap_iter(records.iter()) {
                    let whole = record.tokenize(tokenizer, chat);
                    let whole = whole.with_context(|| place(&self.path, *number))?;
                    cut += usize::from(whole.tokens.len() > context);
                    examples.extend(whole.windows(context));
                }
                bar.finish_and_clear();
                if cut > 0 {
                    output::note(format_args!(
                        "warning: {cut} of {} records are longer than --context {context}, and \
                         are cut into pieces",
                        records.len()
                    ));
                }
            }
        }
        ensure!(!examples.is_empty(), "{} has no text to train on", self.path.display());
        Ok(examples)
    }
}

fn place(path: &Path, line: usize) -> String {
    format!("{}: line {line}", path.display())
}

fn tokenize_in_pieces(mut text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let bar = progress::bytes("Tokenizing", text.len() as u64);
    let mut tokens = Vec::new();
    while !text.trim().is_empty() {
        let from = text.floor_char_boundary(PIECE_BYTES);
        let end = text[from..].find('\n').map_or(text.len(), |offset| from + offset + 1);
        tokens.extend(tokenizer.encode(&text[..end], false)?);
        text = &text[end..];
        bar.inc(end as u64);
    }
    Ok(tokens)
}

impl Record {
    fn parse(line: &str) -> Result<Self> {
        let mut value: Value = serde_json::from_str(line).map_err(|error| {
            // The parser saw one line, so its own line number would mislead.
            let cause = error.to_string().replace("line 1 column", "column");
            anyhow!("not JSON ({cause}); each line must hold one whole object")
        })?;
        ensure!(value.is_object(), "not an object; each line must hold one whole object");
        let mut take = |key| value.get_mut(key).map(Value::take).unwrap_or_default();
        match (take("text"), take("messages")) {
            (_, Value::Array(messages)) => {
                for (number, message) in (1..).zip(&messages) {
                    check_message(message).with_context(|| format!("message {number}"))?;
                }
                ensure!(messages.iter().any(is_answer), "no message has the role `assistant`");
                Ok(Self::Conversation { messages, tools: take("tools") })
            }
            (Value::String(text), Value::Null) => Ok(Self::Text(text)),
            (Value::Null, Value::Null) => bail!("has neither `text` nor `messages`"),
            (_, Value::Null) => bail!("`text` is not a string"),
            _ => bail!("`messages` is not a list"),
        }
    }

    fn tokenize(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Example> {
        let end_tokens = chat.end_tokens(tokenizer);
        match self {
            Self::Text(text) if text.trim().is_empty() => Ok(Example::fully_counted(Vec::new())),
            Self::Text(text) => {
                let mut tokens = tokenizer.encode(text, true)?;
                if tokens.last().is_some_and(|last| !end_tokens.contains(last)) {
                    // The last is the tokenizer's own.
                    tokens.extend(end_tokens.last());
                }
                Ok(Example::fully_counted(tokens))
            }
            Self::Conversation { messages, tools } => {
                let text = chat.conversation(messages, tools)?;
                let (tokens, spans) = tokenizer.encode_with_spans(&text)?;
                let mut counted = vec![false; tokens.len()];
                for turn in (0..messages.len()).filter(|&turn| is_answer(&messages[turn])) {
                    let mut without = messages.clone();
                    without[turn] = json!({"role": "assistant", "content": PLACEHOLDER});
                    let answer = difference(&text, &chat.conversation(&without, tools)?)
                        .context("the chat template leaves out the assistant's message")?;
                    let first = spans.partition_point(|span| span.end <= answer.start);
                    let after = spans.partition_point(|span| span.start < answer.end);
                    // The model must also learn to stop: at its end token, or at what comes next.
                    let is_end = |index: &usize| end_tokens.contains(&tokens[*index]);
                    let is_blank = |index: &usize| text[spans[*index].clone()].trim().is_empty();
                    let next = (after..tokens.len()).find(|i| is_end(i) || !is_blank(i));
                    let end = tokens.len().min(next.filter(is_end).unwrap_or(after) + 1);
                    counted[first.min(end)..end].fill(true);
                }
                Ok(Example { tokens, counted })
            }
        }
    }
}

fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
}

fn check_message(message: &Value) -> Result<()> {
    let role = message["role"].as_str().context("has no `role`")?;
    ensure!(ROLES.contains(&role), "the role `{role}` is not one of {}", ROLES.join(", "));
    let only_calls_tools = message["content"].is_null() && message["tool_calls"].is_array();
    ensure!(message["content"].is_string() || only_calls_tools, "`content` is not a string");
    Ok(())
}

/// The bytes of `text` between the start and the end that it shares with `other`, if they differ.
fn difference(text: &str, other: &str) -> Option<Range<usize>> {
    fn shared(pairs: impl Iterator<Item = (char, char)>) -> usize {
        pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
    }
    let start = shared(text.chars().zip(other.chars()));
    let tail = shared(text[start..].chars().rev().zip(other[start..].chars().rev()));
    (text != other).then_some(start..text.len() - tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text of the tokens that count, with `|` after each run of them.
    fn learned(template: &str, line: &str) -> String {
        let fixture = Path::new("../bnb-candle/tests/fixtures/llama");
        let tokenizer = Tokenizer::read(&fixture.join("tokenizer.json")).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let settings = json!({"chat_template": template, "eos_token": "</s>"});
        std::fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
        let chat = Chat::read(folder.path()).unwrap();
        let example = Record::parse(line).unwrap().tokenize(&tokenizer, &chat).unwrap();
        let pairs: Vec<_> = example.tokens.iter().zip(example.counted).collect();
        let runs = pairs.split(|(_, counted)| !counted).filter(|run| !run.is_empty());
        runs.map(|run| {
            let tokens: Vec<_> = run.iter().map(|(token, _)| **token).collect();
            let ends = tokens.last().copied() == tokenizer.token_to_id("</s>");
            tokenizer.decode(&tokens).unwrap() + if ends { "</s>|" } else { "|" }
        })
        .collect()
    }

    #[test]
    fn only_answers_and_their_endings_count() {
        let turns = [("user", "né"), ("assistant", " né "), ("user", "b"), ("assistant", "b")];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let line = json!({"messages": messages}).to_string();
        for (turn, expected) in [
            ("{{ m.role }}: {{ m.content }}</s>\n", " né </s>|b</s>|"),
            ("[{{ m.role }}]{{ m.content | trim }} </s>", "né </s>|b </s>|"),
            ("{{ m.role }}: {{ m.content | trim }}\n", "né\n|b\n|"),
            ("{% if loop.last %}<think>{% endif %}{{ m.content | trim }}</s>", "né</s>|b</s>|"),
        ] {
            let template = format!("{{% for m in messages %}}{turn}{{% endfor %}}");
            assert_eq!(learned(&template, &line), expected);
        }
        assert_eq!(learned("", r#"{"text": "all of it"}"#), "all of it</s>|");
    }
}

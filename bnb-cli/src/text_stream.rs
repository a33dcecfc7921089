//! Turns tokens into text as they arrive, without ever splitting a character.

use anyhow::Result;

use crate::tokenizer::Tokenizer;

pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// Tokens already shown, which decide how the next are spaced, then tokens held back.
    tokens: Vec<u32>,
    shown: usize,
}

impl<'a> TextStream<'a> {
    /// A stream whose text continues that of the tokens `before`.
    pub fn new(tokenizer: &'a Tokenizer, before: &[u32]) -> Self {
        Self { tokenizer, tokens: before.to_vec(), shown: before.len() }
    }

    /// The text that `token` completes, which may be none yet.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let text = self.held_back()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.shown);
        self.shown = self.tokens.len();
        Ok(text)
    }

    /// The text of the tokens not yet shown.
    pub fn held_back(&self) -> Result<String> {
        let (shown, all) = (
            self.tokenizer.decode(&self.tokens[..self.shown])?,
            self.tokenizer.decode(&self.tokens)?,
        );
        match all.strip_prefix(&shown) {
            Some(new) => Ok(new.to_owned()),
            // One invalid byte makes some tokenizers garble the valid bytes before it.
            None => self.tokenizer.decode(&self.tokens[self.shown..]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A tokenizer in Llama 2's style, which drops a leading space and spells rare text in bytes.
    fn tokenizer() -> Tokenizer {
        let tokenizer = serde_json::json!({
            "model": {"type": "BPE", "merges": [], "vocab": {"▁a": 0, "<0xC3>": 1, "<0xA9>": 2}},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
        });
        Tokenizer::from_json(&tokenizer)
    }

    #[test]
    fn characters_stay_whole_and_spaces_are_kept() {
        let tokenizer = tokenizer();
        let mut stream = TextStream::new(&tokenizer, &[]);
        let pieces = [0, 0, 1, 2, 1, 2, 1].map(|token| stream.push(token).unwrap());
        assert_eq!(pieces, ["a", " a", "", "é", "", "é", ""]);
        assert_eq!(stream.held_back().unwrap(), "\u{fffd}");
        assert_eq!(TextStream::new(&tokenizer, &[0]).push(0).unwrap(), " a");
    }
}

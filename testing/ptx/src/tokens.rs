//! Splits PTX into words and punctuation.

use crate::Error;

pub(crate) struct Tokens<'a> {
    rest: &'a str,
    next: &'a str,
    next_line: usize,
    /// The line of the token taken last.
    pub line: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut tokens = Self { rest: text, next: "", next_line: 1, line: 1 };
        tokens.take();
        tokens
    }

    /// The next token, which is empty at the end.
    pub fn peek(&self) -> &'a str {
        self.next
    }

    pub fn take(&mut self) -> &'a str {
        self.line = self.next_line;
        self.skip_blanks();
        let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_$%.".contains(byte);
        let len = match self.rest.bytes().take_while(in_word).count() {
            0 => self.rest.chars().next().map_or(0, char::len_utf8),
            len => len,
        };
        let (token, rest) = self.rest.split_at(len);
        self.rest = rest;
        std::mem::replace(&mut self.next, token)
    }

    fn skip_blanks(&mut self) {
        loop {
            let len = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'\n', ..] => {
                    self.next_line += 1;
                    1
                }
                [b' ' | b'\t' | b'\r', ..] => 1,
                _ => return,
            };
            self.rest = &self.rest[len..];
        }
    }

    /// Takes the next token if it is this one.
    pub fn accept(&mut self, token: &str) -> bool {
        let found = self.next == token;
        if found {
            self.take();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<(), Error> {
        match self.take() {
            found if found == token => Ok(()),
            found => Err(self.error(format!("expected `{token}`, found `{found}`"))),
        }
    }

    /// Takes an integer, or a single-precision literal as its bits.
    pub fn number(&mut self) -> Result<u64, Error> {
        let negative = self.accept("-");
        let token = self.take();
        let digits = token.strip_suffix('U').unwrap_or(token);
        let value = match digits.split_at_checked(2) {
            Some(("0x" | "0X", hex)) => u64::from_str_radix(hex, 16).ok(),
            Some(("0f" | "0F", hex)) if !negative => u64::from_str_radix(hex, 16).ok(),
            Some((head, _)) if head.starts_with('0') => u64::from_str_radix(digits, 8).ok(),
            _ => digits.parse().ok(),
        };
        let value = value.ok_or_else(|| self.error(format!("`{token}` is not a number")))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// Takes a count or a size.
    pub fn size(&mut self) -> Result<usize, Error> {
        let number = u32::try_from(self.number()?);
        number.map(|size| size as usize).map_err(|_| self.error("the size is out of range"))
    }

    /// Takes one or more items with commas between them.
    pub fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let mut items = vec![item(self)?];
        while self.accept(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn error(&self, reason: impl Into<String>) -> Error {
        Error::Parse { line: self.line, reason: reason.into() }
    }
}

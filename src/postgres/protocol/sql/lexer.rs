//! Cuts SQL into tokens and statements, where the server would. It takes any bytes: a quote or a
//! comment that is never closed runs to the end.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// A keyword, or a name without quotes.
    Word,
    QuotedName,
    /// In single quotes or in dollar quotes.
    String,
    Number,
    /// `$1`, `$2` and so on.
    Parameter,
    /// Any other byte.
    Symbol,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Token<'a> {
    pub kind: Kind,
    pub text: &'a [u8],
    /// The white space and the comments in front of it.
    pub gap: &'a [u8],
}

impl<'a> Token<'a> {
    /// Whether it is one of these keywords or symbols.
    pub fn is(&self, words: &[&str]) -> bool {
        matches!(self.kind, Kind::Word | Kind::Symbol) && is_one_of(self.text, words)
    }

    /// Whether it spells one of these names, in quotes of any kind or in none.
    pub fn spells(&self, names: &[&str]) -> bool {
        is_one_of(self.unquoted(), names)
    }

    /// Escapes are left as they are.
    pub fn unquoted(&self) -> &'a [u8] {
        let (open, close) = match (self.kind, self.text) {
            (Kind::String, [b'e' | b'E', ..]) => (2, 1),
            (Kind::String, [b'$', ..]) => dollar_tag(self.text).map_or((0, 0), |tag| (tag, tag)),
            (Kind::String | Kind::QuotedName, _) => (1, 1),
            _ => (0, 0),
        };
        (self.text.get(open..self.text.len() - close)).unwrap_or_default()
    }

    /// What it adds to the depth of parentheses.
    pub fn nesting(&self) -> isize {
        isize::from(self.text == b"(") - isize::from(self.text == b")")
    }
}

/// The tokens of some SQL.
#[derive(Clone, Debug)]
pub(crate) struct Lexer<'a> {
    rest: &'a [u8],
    backslash_escapes: bool,
}

impl<'a> Lexer<'a> {
    pub fn new(sql: &'a [u8]) -> Self {
        Self {
            rest: sql,
            backslash_escapes: false,
        }
    }

    /// As a session with `standard_conforming_strings = off` reads it.
    pub fn with_backslash_escapes(sql: &'a [u8]) -> Self {
        Self {
            rest: sql,
            backslash_escapes: true,
        }
    }

    /// The text that has not been read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// What follows the next token, if that is one of `words`.
    pub fn after(&self, words: &[&str]) -> Option<Self> {
        let mut rest = self.clone();
        rest.next()?.is(words).then_some(rest)
    }

    pub fn starts_with(&self, words: &[&str]) -> bool {
        self.after(words).is_some()
    }

    /// What follows any number of `words`.
    pub fn skipping(mut self, words: &[&str]) -> Self {
        while let Some(rest) = self.after(words) {
            self = rest;
        }
        self
    }

    pub fn contains(&self, words: &[&str]) -> bool {
        self.clone().any(|token| token.is(words))
    }

    /// The same for words that follow each other.
    pub fn contains_phrase(&self, phrase: &[&str]) -> bool {
        let mut rest = self.clone();
        while (phrase.iter().copied())
            .try_fold(rest.clone(), |rest, word| rest.after(&[word]))
            .is_none()
        {
            if rest.next().is_none() {
                return false;
            }
        }
        true
    }

    /// Its words and quoted names, without their quotes.
    pub fn names(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let is_name = |token: &Token<'_>| matches!(token.kind, Kind::Word | Kind::QuotedName);
        self.clone().filter(is_name).map(|name| name.unquoted())
    }

    /// Each statement that is not empty, without its semicolon.
    pub fn statements(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            self = self.clone().skipping(&[";"]);
            let start = self.clone();
            let length = self.skip_statement();
            (length > 0).then(|| Self {
                rest: &start.rest[..length],
                ..start
            })
        })
    }

    /// Returns the length up to the end of the statement's last token. A semicolon ends none inside
    /// parentheses, as in `CREATE RULE`, or inside a routine's `BEGIN ATOMIC … END`.
    fn skip_statement(&mut self) -> usize {
        let creates_routine = self.after(&["create"]).is_some_and(|rest| {
            (rest.skipping(&["or", "replace"])).starts_with(&["function", "procedure"])
        });
        let (mut length, mut depth, mut in_body) = (0, 0, false);
        let mut previous: Option<Token<'_>> = None;
        for token in self {
            let follows = |words| previous.is_some_and(|previous| previous.is(words));
            if depth <= 0 && !in_body && token.text == b";" {
                break;
            } else if depth <= 0 && creates_routine {
                in_body |= token.is(&["atomic"]) && follows(&["begin"]);
                in_body &= !(token.is(&["end"]) && follows(&[";", "atomic"]));
            }
            depth += token.nesting();
            length += token.gap.len() + token.text.len();
            previous = Some(token);
        }
        length
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let (gap, sql) = self.rest.split_at(gap_len(self.rest));
        let (kind, length) = match sql {
            [] => return None,
            [b'\'', ..] => (Kind::String, string_len(sql, self.backslash_escapes)),
            [b'e' | b'E', b'\'', ..] => (Kind::String, 1 + string_len(&sql[1..], true)),
            [b'"', ..] => (Kind::QuotedName, quoted_len(sql, false)),
            [b'$', b'0'..=b'9', ..] => (Kind::Parameter, 1 + run(&sql[1..], u8::is_ascii_digit)),
            [b'$', ..] => dollar_quoted_len(sql).map_or((Kind::Symbol, 1), |n| (Kind::String, n)),
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Kind::Number, number_len(sql)),
            [first, ..] if is_in_word(first) => {
                (Kind::Word, run(sql, |b| is_in_word(b) || *b == b'$'))
            }
            _ => (Kind::Symbol, 1),
        };
        let (text, rest) = sql.split_at(length);
        self.rest = rest;
        Some(Token { kind, text, gap })
    }
}

pub(super) fn is_one_of(word: &[u8], words: &[&str]) -> bool {
    (words.iter()).any(|other| word.eq_ignore_ascii_case(other.as_bytes()))
}

pub(super) fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii()
}

fn run(sql: &[u8], belongs: impl Fn(&u8) -> bool) -> usize {
    sql.iter().position(|b| !belongs(b)).unwrap_or(sql.len())
}

/// White space and comments, which nest.
fn gap_len(sql: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        at += match &sql[at..] {
            [b'/', b'*', ..] => {
                depth += 1;
                2
            }
            [b'*', b'/', ..] if depth > 0 => {
                depth -= 1;
                2
            }
            [_, ..] if depth > 0 => 1,
            comment @ [b'-', b'-', ..] => run(comment, |byte| !b"\r\n".contains(byte)),
            [b' ' | b'\t'..=b'\r', ..] => 1,
            _ => return at,
        };
    }
}

/// A string may go on in new quotes on a later line, under the same rule for backslashes.
fn string_len(sql: &[u8], backslash_escapes: bool) -> usize {
    let mut end = quoted_len(sql, backslash_escapes);
    loop {
        let next = end + gap_len(&sql[end..]);
        if sql.get(next) != Some(&b'\'') {
            return end;
        }
        end = next + quoted_len(&sql[next..], backslash_escapes);
    }
}

/// From the quote that `sql` starts with to the one that closes it. A doubled one closes nothing.
fn quoted_len(sql: &[u8], backslash_escapes: bool) -> usize {
    let (quote, mut at) = (sql[0], 1);
    while let Some(&byte) = sql.get(at) {
        at += match byte {
            b'\\' if backslash_escapes => 2,
            _ if byte != quote => 1,
            _ if sql.get(at + 1) == Some(&quote) => 2,
            _ => return at + 1,
        };
    }
    sql.len()
}

/// The length of the `$tag$` that `sql` starts with.
fn dollar_tag(sql: &[u8]) -> Option<usize> {
    let end = 1 + run(&sql[1..], is_in_word);
    (sql.get(end) == Some(&b'$')).then_some(end + 1)
}

fn dollar_quoted_len(sql: &[u8]) -> Option<usize> {
    let (tag, body) = sql.split_at(dollar_tag(sql)?);
    let closed_at = (body.windows(tag.len())).position(|next| next[0] == b'$' && next == tag);
    Some(closed_at.map_or(sql.len(), |at| at + 2 * tag.len()))
}

/// Also `1.5e-3`, `0xFF` and `1_000`.
fn number_len(sql: &[u8]) -> usize {
    let digits = |sql| run(sql, |byte| is_in_word(byte) || *byte == b'.');
    match sql.split_at(digits(sql)) {
        (start @ [.., b'e' | b'E'], [b'+' | b'-', exponent @ ..])
            if exponent.first().is_some_and(u8::is_ascii_digit) =>
        {
            start.len() + 1 + digits(exponent)
        }
        (number, _) => number.len(),
    }
}

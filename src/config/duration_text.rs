//! The serialized form of times: text with a unit, such as `30s`.

use std::fmt;
use std::time::Duration;

use humantime_serde::re::humantime::parse_duration;
pub(crate) use humantime_serde::serialize;
use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    from.deserialize_any(Parser)
}

struct Parser;

impl Visitor<'_> for Parser {
    type Value = Duration;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a time with a unit, such as 250ms, 30s or 5m")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Duration, E> {
        let found = Unexpected::Str(text);
        // humantime would read `5M` as five months.
        if text.contains('M') {
            return Err(E::invalid_value(found, &"lower case: 5m is five minutes"));
        }
        parse_duration(text).map_err(|_| E::invalid_value(found, &self))
    }

    /// Zero needs no unit.
    fn visit_u64<E: Error>(self, number: u64) -> Result<Duration, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Duration, E> {
        self.visit_str(&number.to_string())
    }
}

/// A time that may be null.
pub(crate) mod optional {
    pub(crate) use super::serialize;
    use super::{Deserialize, Deserializer, Duration};

    #[derive(Deserialize)]
    #[serde(transparent)]
    struct Time(#[serde(with = "super")] Duration);

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Duration>, D::Error> {
        Ok(Option::deserialize(from)?.map(|Time(time)| time))
    }
}

/// A back-off: a list, or comma-separated text in an environment variable.
pub(crate) mod list {
    use humantime_serde::Serde;
    use serde::Serializer;

    use super::{Deserialize, Deserializer, Duration, Error, Parser, Visitor};

    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = r#"expected delays such as ["1s", "2s"] or "1s, 2s""#
    )]
    enum Written {
        List(Vec<String>),
        Text(String),
    }

    pub(crate) fn serialize<S: Serializer>(
        delays: &Option<Vec<Duration>>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(delays.iter().flatten().map(Serde::from))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Vec<Duration>>, D::Error> {
        let delays = match Option::deserialize(from)? {
            None => return Ok(None),
            Some(Written::List(delays)) => delays,
            Some(Written::Text(text)) if text.split(',').any(is_sum) => {
                return Err(Error::custom(
                    "expected a comma between delays, as in \"1s, 2s\"",
                ));
            }
            Some(Written::Text(text)) => text.split(',').map(str::to_owned).collect(),
        };
        let parsed = delays.iter().map(|delay| Parser.visit_str(delay));
        parsed.collect::<Result<_, _>>().map(Some)
    }

    /// humantime would read `1s 2s` as one delay of three seconds.
    fn is_sum(text: &str) -> bool {
        let words = text.split_whitespace();
        words
            .filter(|word| word.starts_with(char::is_numeric))
            .count()
            > 1
    }
}

//! The serialized form of lists. An environment variable has one as text with commas.

use serde::{Deserialize, Deserializer};

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = r#"expected a list of texts, or one text with commas, as in ["1s", "2s"] or "1s, 2s""#
)]
enum Written {
    List(Vec<String>),
    Text(String),
}

impl Written {
    /// `None` for an empty variable, even if the loader has split it into one empty item.
    fn items(&self) -> Option<Vec<&str>> {
        let items: Vec<_> = match self {
            Self::List(items) => items.iter().map(|item| item.trim()).collect(),
            Self::Text(text) => text.split(',').map(str::trim).collect(),
        };
        (items != [""]).then_some(items)
    }
}

#[cfg(feature = "postgres")]
pub(crate) fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let written = Written::deserialize(from)?;
    let names = written.items().unwrap_or_default();
    Ok(names.into_iter().map(str::to_owned).collect())
}

pub(crate) mod delays {
    use std::time::Duration;

    use humantime_serde::Serde;
    use serde::Serializer;
    use serde::de::Error;

    use super::{Deserialize, Deserializer, Written};
    use crate::config::scalar;

    pub(crate) fn serialize<S: Serializer>(
        delays: &Option<Vec<Duration>>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(delays.iter().flatten().map(Serde::from))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Vec<Duration>>, D::Error> {
        let written = Option::<Written>::deserialize(from)?;
        if matches!(&written, Some(Written::Text(text)) if text.split(',').any(is_sum)) {
            return Err(Error::custom(
                "expected a comma between delays, as in \"1s, 2s\"",
            ));
        }
        let delays = written.as_ref().and_then(Written::items);
        (delays.map(|delays| delays.into_iter().map(scalar::parse).collect())).transpose()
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

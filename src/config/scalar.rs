//! Single values of a file or the environment, as serde hands them over.
//!
//! A loader that is asked for a number may convert whatever it has: the `config` crate makes 0 of
//! `off`, and 3 of 2.6. So each value is taken as it was written, and parsed here.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

pub(crate) trait Scalar: Sized {
    const EXPECTED: &str;

    /// The error says what was expected instead.
    fn parse(text: &str) -> Result<Self, &'static str>;
}

impl Scalar for usize {
    const EXPECTED: &str = "an integer, 0 or more";

    fn parse(text: &str) -> Result<Self, &'static str> {
        text.parse().map_err(|_| Self::EXPECTED)
    }
}

impl Scalar for bool {
    const EXPECTED: &str = "a boolean: true or false";

    fn parse(text: &str) -> Result<Self, &'static str> {
        match &*text.to_ascii_lowercase() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err(Self::EXPECTED),
        }
    }
}

/// Empty means unset, since the environment has no null.
impl<T: Scalar> Scalar for Option<T> {
    const EXPECTED: &str = T::EXPECTED;

    fn parse(text: &str) -> Result<Self, &'static str> {
        (!text.is_empty()).then(|| T::parse(text)).transpose()
    }
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: Scalar>(from: D) -> Result<T, D::Error> {
    from.deserialize_any(Parser(PhantomData))
}

/// Drops the blanks and line ends that an env file leaves around a value.
pub(super) fn parse<T: Scalar, E: Error>(text: &str) -> Result<T, E> {
    T::parse(text.trim()).map_err(|expected| E::invalid_value(Unexpected::Str(text), &expected))
}

/// A name is asked for as text, so that one such as `1.10` is not read as a number.
pub(crate) fn name<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(String::deserialize(from)?.trim().to_owned())
}

pub(crate) fn optional_name<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<String>, D::Error> {
    let name = Option::<String>::deserialize(from)?.unwrap_or_default();
    Ok(Some(name.trim().to_owned()).filter(|name| !name.is_empty()))
}

struct Parser<T>(PhantomData<T>);

impl<'de, T: Scalar> Visitor<'de> for Parser<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        parse(text)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<T, E> {
        parse(&value.to_string())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<T, E> {
        parse(&value.to_string())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<T, E> {
        parse(&value.to_string())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<T, E> {
        parse(&value.to_string())
    }

    fn visit_unit<E: Error>(self) -> Result<T, E> {
        parse("")
    }

    fn visit_none<E: Error>(self) -> Result<T, E> {
        parse("")
    }

    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<T, D::Error> {
        deserialize(from)
    }
}

//! The serialized form of times: text with a unit, such as `30s`.

use std::time::Duration;

use humantime_serde::re::humantime::parse_duration;
pub(crate) use humantime_serde::serialize;

use super::scalar::Scalar;
pub(crate) use super::scalar::deserialize;

impl Scalar for Duration {
    const EXPECTED: &str = "a time with a unit, such as 250ms, 30s or 5m";

    fn parse(text: &str) -> Result<Self, &'static str> {
        // humantime would read `5M` as five months.
        if text.contains('M') {
            return Err("lower case: 5m is five minutes");
        }
        parse_duration(text).map_err(|_| Self::EXPECTED)
    }
}

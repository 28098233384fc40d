//! A statement as the server has described it to the driver.
//!
//! The driver encodes parameters and decodes rows by that description for as long as it keeps the
//! statement, whatever becomes of the schema.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState};
use std::sync::LazyLock;

use tokio_postgres::types::Type;

use super::frames::{put_frame, string, strings};

/// How the driver ends a Bind: one format for all columns, which is binary.
const ALL_BINARY: &[u8] = &[0, 1, 0, 1];
const BINARY: [u8; 2] = [0, 1];

#[derive(Default)]
pub(super) struct Description {
    /// The driver's name for it.
    pub(super) name: Box<[u8]>,
    pub(super) text: Box<[u8]>,
    pub(super) text_hash: u64,
    /// Which of its texts a pooler was given.
    pub(super) revision: u64,
    /// The number and the types of its parameters, as its caller has declared them and as the server
    /// has completed them. Both have the form that a Parse takes.
    pub(super) declared: Box<[u8]>,
    pub(super) parameters: Box<[u8]>,
    /// The body of a RowDescription, or empty.
    pub(super) columns: Box<[u8]>,
}

impl Description {
    /// As much as the body of a Parse says.
    pub(super) fn of_parse(body: &[u8]) -> Self {
        let (name, text) = (string(body, 0), string(body, 1));
        let declared = body.get(name.len() + text.len() + 2..).unwrap_or_default();
        Self {
            name: name.into(),
            text: text.into(),
            text_hash: hash(text),
            declared: declared.into(),
            ..Self::default()
        }
    }

    /// The same on every connection that has been told the same.
    pub(super) fn fingerprint(&self) -> u64 {
        let columns = names_and_types(&self.columns).fold(0, |all, next| hash((all, next)));
        hash((self.text_hash, &self.declared, &self.parameters, columns))
    }

    /// The driver parses and runs it in one request, as `query_typed` does.
    pub(super) fn is_unnamed(&self) -> bool {
        self.name.is_empty()
    }

    pub(super) fn has_inferred_types(&self) -> bool {
        self.declared != self.parameters
    }

    pub(super) fn types(&self) -> impl Iterator<Item = [u8; 4]> {
        parameter_types(&self.parameters).chain(names_and_types(&self.columns).map(|(_, oid)| oid))
    }

    /// Whether a ParameterDescription has the same types. `varchar` often becomes `text`, which
    /// changes nothing for a parameter.
    pub(super) fn has_parameters(&self, parameters: &[u8]) -> bool {
        let plain = |oid| match Type::from_oid(u32::from_be_bytes(oid)) {
            Some(Type::VARCHAR) => Type::TEXT.oid().to_be_bytes(),
            _ => oid,
        };
        (parameter_types(&self.parameters).map(plain)).eq(parameter_types(parameters).map(plain))
    }

    /// The settings that `COMPARE_TYPES` reads.
    pub(super) fn comparison(&self) -> [(&'static str, String); 3] {
        let array = |types: &[u8]| {
            let id = |oid| Some(u32::from_be_bytes(oid)).filter(|id| *id != 0);
            let ids = parameter_types(types)
                .map(id)
                .chain(std::iter::repeat(None));
            let ids = ids.take(parameter_types(&self.parameters).count());
            let ids = ids.map(|id| id.unwrap_or(Type::UNKNOWN.oid()).to_string());
            format!("{{{}}}", Vec::from_iter(ids).join(","))
        };
        let text = String::from_utf8_lossy(&self.text).into_owned();
        [
            ("mendpool.statement", text),
            ("mendpool.declared", array(&self.declared)),
            ("mendpool.described", array(&self.parameters)),
        ]
    }

    /// Whether a RowDescription has the same names and types. A table may have been made anew.
    pub(super) fn has_columns(&self, columns: &[u8]) -> bool {
        names_and_types(&self.columns).eq(names_and_types(columns))
    }

    /// For a statement that has just been parsed again, whose columns the server knows nothing of.
    /// `values` is the driver's Bind from the end of the statement's name on.
    pub(super) fn put_bind(&self, portal: &[u8], name: &[u8], values: &[u8], out: &mut Vec<u8>) {
        // Given a format for each column, the server checks their number before it runs anything.
        match (values.strip_suffix(ALL_BINARY), self.columns.first_chunk()) {
            (Some(values), Some(count)) => {
                let formats = BINARY.repeat(u16::from_be_bytes(*count).into());
                put_frame(out, b'B', &[portal, b"\0", name, values, count, &formats]);
            }
            _ => put_frame(out, b'B', &[portal, b"\0", name, values]),
        }
        put_frame(out, b'D', &[b"P", portal, b"\0"]);
    }
}

/// Keyed, since the values may come from an app's users. It is the same throughout the process.
pub(super) fn hash(value: impl Hash) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(value)
}

/// The same in every process, for a text that they are to share.
pub(super) fn stable_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

fn parameter_types(description: &[u8]) -> impl Iterator<Item = [u8; 4]> {
    description
        .get(2..)
        .unwrap_or_default()
        .as_chunks()
        .0
        .iter()
        .copied()
}

fn names_and_types(description: &[u8]) -> impl Iterator<Item = (&[u8], [u8; 4])> {
    let mut rest = description.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let name = strings(rest).next()?;
        let (details, after) = rest.get(name.len() + 1..)?.split_first_chunk::<18>()?;
        rest = after;
        Some((name, *details[6..].first_chunk()?))
    })
}

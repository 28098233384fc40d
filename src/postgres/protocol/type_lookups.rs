//! What the driver has asked the catalog about custom types, and what it was told.
//!
//! `ALTER TYPE` keeps the type's id, so no description shows it. Asking the same again does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::description::Description;
use super::frames::frames;

type Oid = [u8; 4];

const FIELDS: &[u8] = b"pg_attribute";

pub(super) struct Lookup {
    subject: Oid,
    pub(super) statement: Arc<Description>,
    /// The driver's Bind from the end of the statement's name on.
    pub(super) values: Box<[u8]>,
    /// The DataRows of its answer.
    pub(super) rows: Vec<u8>,
    /// Fields are read by their place, so an old list of them gives wrong values. An enum's label
    /// travels as text, and is right whatever the driver believes.
    pub(super) is_of_fields: bool,
    /// A change has been reported.
    is_outdated: AtomicBool,
}

impl Lookup {
    /// For a query of the catalog. `None` unless its one parameter could be an id.
    pub(super) fn new(statement: &Arc<Description>, values: &[u8]) -> Option<Self> {
        let (formats, rest) = values.get(1..)?.split_first_chunk()?;
        let parameters = rest.get(2 * usize::from(u16::from_be_bytes(*formats))..)?;
        let one_of_four_bytes = parameters.strip_prefix(&[0, 1, 0, 0, 0, 4])?;
        Some(Self {
            subject: *one_of_four_bytes.first_chunk()?,
            statement: statement.clone(),
            values: values.into(),
            rows: Vec::new(),
            is_of_fields: (statement.text.windows(FIELDS.len())).any(|word| word == FIELDS),
            is_outdated: false.into(),
        })
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    /// Any value that could be the id of a type or of a table.
    fn ids(&self) -> impl Iterator<Item = Oid> {
        let values = frames(&self.rows).flat_map(|(_, row)| values_of(row));
        values.filter_map(|value| value.try_into().ok())
    }
}

#[derive(Default)]
pub(super) struct TypeLookups {
    pub(super) is_off: bool,
    /// Some fields have changed, and the driver still has the old ones.
    pub(super) mislead_driver: bool,
    /// By their subject, and the hash of their text.
    all: BTreeMap<(Oid, u64), Arc<Lookup>>,
}

impl TypeLookups {
    pub(super) fn add(&mut self, lookup: Lookup) {
        let key = (lookup.subject, lookup.statement.text_hash);
        self.all.insert(key, Arc::new(lookup));
    }

    pub(super) fn clear(&mut self) {
        self.all.clear();
        self.mislead_driver = false;
    }

    pub(super) fn of_fields(&self) -> Vec<Arc<Lookup>> {
        let all = self.all.values();
        Vec::from_iter(
            all.filter(|it| it.is_of_fields && !it.is_outdated())
                .cloned(),
        )
    }

    pub(super) fn changed(&mut self, lookup: &Lookup) {
        lookup.is_outdated.store(true, Relaxed);
        self.mislead_driver |= lookup.is_of_fields;
    }

    /// Whether the driver would misread the rows of a statement that it has just parsed.
    pub(super) fn misread(&self, columns: &[u8]) -> bool {
        let statement = || Description {
            columns: columns.into(),
            ..Description::default()
        };
        self.mislead_driver
            && (self.behind(&statement()).iter()).any(|it| it.is_of_fields && it.is_outdated())
    }

    /// Those about the types of a statement, and about the types inside them.
    pub(super) fn behind(&self, statement: &Description) -> Vec<Arc<Lookup>> {
        if self.all.is_empty() {
            return Vec::new();
        }
        let mut open: Vec<_> = statement.types().collect();
        let (mut seen, mut found) = (BTreeSet::new(), Vec::new());
        while let Some(id) = open.pop() {
            let about = self.all.range((id, 0)..=(id, u64::MAX));
            for (_, lookup) in seen.insert(id).then_some(about).into_iter().flatten() {
                open.extend(lookup.ids());
                found.push(lookup.clone());
            }
        }
        found
    }
}

fn values_of(row: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = row.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        rest = after;
        // NULL has the length -1.
        rest.split_off(..usize::try_from(i32::from_be_bytes(*length)).unwrap_or(0))
    })
}

//! What stands between the pool and its server.

/// What is in front of the server. See [`Postgres::pooler`](crate::Postgres::pooler).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooler {
    /// Nothing, or a proxy that gives each connection a new backend, as Neon's direct endpoint does.
    None,
    /// A pooler that leaves each connection its backend until it closes.
    Session,
    /// A pooler that may run each transaction on another backend. This mode is safe everywhere.
    Transaction,
}

impl Pooler {
    /// From the process id that came with the login, and the backend's own. A pooler makes one up,
    /// and nothing tells which mode it is in.
    pub(crate) fn found(announced: Option<i32>, backend: Option<i32>) -> Self {
        match announced.is_some() && announced == backend {
            true => Self::None,
            false => Self::Transaction,
        }
    }
}

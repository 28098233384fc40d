//! Other people's code on a connection that a scope lends, against a real server.

mod generated;
mod migrations;
mod query_builder;
mod route;

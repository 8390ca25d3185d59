//! What a run found, as JSON, tables and HTML.

mod schema;

pub use schema::*;

//! Tokenizing rate on prose and on degenerate text.

//! Text files to token ids.

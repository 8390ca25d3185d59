//! The importance matrix: its statistics, their merging and their files.

//! The `tokenize` part of the command line.

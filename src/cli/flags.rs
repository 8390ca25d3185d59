//! The `flags` part of the command line.

//! The `merge` part of the command line.

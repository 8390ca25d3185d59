//! The `rank` part of the command line.

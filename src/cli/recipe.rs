//! The `recipe` part of the command line.

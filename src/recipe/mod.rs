//! Chooses a type for each tensor.

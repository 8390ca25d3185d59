//! Decoding rate of each weight type.

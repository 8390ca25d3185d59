//! Every kernel that this CPU has, and the twins of the others, against plain `f64` arithmetic.

mod attention;
mod eight_bits;
mod elementwise;
mod memory;
mod pooled_attention;
mod product;
mod scans;
mod selection;
mod strassen;
mod support;
mod triangle;

//! ik_llama.cpp's `_R4`, `_R8` and `_R16` types, which store that many rows as a group.
//!
//! A block holds the same columns of all rows of the group, with the rows taking turns in each of its
//! fields. The values follow the formulas of the type without the suffix. Each decoder picks out the
//! fields of one `row` of the group and leaves the others alone, so rows can be read in any order and
//! none is decoded twice.

mod codes;
pub mod i_quants;
pub mod ik_quants;
pub mod k_quants;
pub mod simple;

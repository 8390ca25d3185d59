//! The inner loop of every product, once per instruction set.
//!
//! A new kernel is a file here that fills in a [`kernel::Kernel`], and a line in
//! `Kernel::available`.

#[cfg(target_arch = "aarch64")]
pub mod i8mm;
pub mod kernel;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod plain;
mod sweep;
#[cfg(target_arch = "x86_64")]
pub mod x86;

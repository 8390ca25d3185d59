//! Importance matrices, layer rankings and quantization recipes for GGUF models.
//!
//! The product is the `lim-imatrix` binary, and the library has no public API. Its modules are hidden: they
//! are reachable only for this package's binary, tests, benchmarks and examples, and change without notice.

#[doc(hidden)]
pub mod atomic;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod foreign;
#[doc(hidden)]
pub mod gguf;
#[doc(hidden)]
pub mod hub;
#[doc(hidden)]
pub mod imatrix;
#[doc(hidden)]
pub mod jobs;
#[doc(hidden)]
pub mod kernels;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod pipeline;
#[doc(hidden)]
pub mod quant;
#[doc(hidden)]
pub mod recipe;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod rounding;
#[doc(hidden)]
pub mod stats;
#[doc(hidden)]
pub mod system;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod units;

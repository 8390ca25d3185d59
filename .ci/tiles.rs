//! The kernels' tiles alone, which compile in seconds, for `.ci/inner-loops`.
#![allow(dead_code)]

#[path = "../src/kernels"]
pub mod kernels {
    pub mod arithmetic;
    pub mod hadamard;
    pub mod math;
    pub mod scratch;
    pub mod simd;
    pub mod tile;
}

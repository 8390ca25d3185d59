//! What the test binaries share. Include it with `#[path = "../support/mod.rs"] mod support;`.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod entries;
pub mod in_process;
pub mod random;
pub mod released;
pub mod routing;
pub mod tiny;

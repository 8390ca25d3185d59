//! Attention over a window and over pools of earlier tokens.

use anyhow::{Result, bail};

use super::interface::Mixer;
use crate::model::binder::Binder;
use crate::model::spec::CompressedSpec;

pub fn bind(_: &mut Binder, _: &CompressedSpec) -> Result<Box<dyn Mixer>> {
    bail!("compressed attention is not supported")
}

//! The integers and strings that a header is made of. All are little-endian, and a string starts
//! with its length.

use anyhow::{Result, bail};
use byteorder::{ByteOrder, LittleEndian};

/// The unread rest of a header. Every read checks the length first.
pub(super) struct HeaderReader<'a>(pub &'a [u8]);

impl<'a> HeaderReader<'a> {
    pub fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let Some((taken, rest)) = usize::try_from(len)
            .ok()
            .and_then(|len| self.0.split_at_checked(len))
        else {
            bail!("the header runs past the end of the file, which is truncated or damaged");
        };
        self.0 = rest;
        Ok(taken)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.take(4).map(LittleEndian::read_u32)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.take(8).map(LittleEndian::read_u64)
    }

    pub fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.u64()?;
        self.take(len)
    }
}

pub(super) fn encode_string(text: &[u8], out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text);
}

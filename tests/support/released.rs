//! Files in each released version of the formats, and the framing of checkpoints.

use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

/// Imatrices, reports and checkpoints have these versions.
pub const VERSIONS: [u32; 3] = [1, 2, 3];

pub fn stored(version: u32, name: &str) -> Vec<u8> {
    std::fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/version-{version}/{name}")),
    )
    .unwrap()
}

/// The header and the arrays.
pub fn split_checkpoint(bytes: &[u8]) -> (&[u8], &[u8]) {
    let header_len = u64::from_le_bytes(bytes[12..20].try_into().unwrap());
    bytes[20..bytes.len() - 8].split_at(header_len as usize)
}

pub fn join_checkpoint(header: &[u8], arrays: &[u8]) -> Vec<u8> {
    let header_len = (header.len() as u64).to_le_bytes();
    sealed(
        [
            b"LIMCKPT\n\x01\0\0\0",
            &header_len[..],
            header,
            arrays,
            &[0; 8],
        ]
        .concat(),
    )
}

/// Gives changed content a checksum that fits it.
pub fn sealed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 8);
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}

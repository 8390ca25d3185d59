//! Seeded numbers that are the same bits on every platform, since stored results depend on them.

/// SplitMix64.
pub struct Random(u64);

impl Random {
    /// A stream for each `label`, so that drawing from one never shifts another.
    pub fn new(seed: u64, label: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64_with_seed(label.as_bytes(), seed))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * ((self.bits() >> 40) as f32 / (1 << 24) as f32)
    }

    /// Roughly normal, with mean 0 and variance 1. A sum, because logarithms differ between platforms.
    pub fn bell(&mut self) -> f32 {
        (0..3).map(|_| self.between(-1.0, 1.0)).sum()
    }
}

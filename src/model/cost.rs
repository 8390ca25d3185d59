//! What a part of the model takes to run, for planning waves and probes.

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Multiply-adds per token; those in `f32` count twice.
    pub work: f64,
    /// Memory for each row of a wave.
    pub wave_bytes: usize,
    /// Memory for each row of a batch.
    pub batch_bytes: usize,
    pub thread_bytes: usize,
}

impl Cost {
    /// The cost of this part followed by another, which reuses its memory.
    pub fn then(self, other: Self) -> Self {
        Self {
            work: self.work + other.work,
            wave_bytes: self.wave_bytes.max(other.wave_bytes),
            batch_bytes: self.batch_bytes.max(other.batch_bytes),
            thread_bytes: self.thread_bytes.max(other.thread_bytes),
        }
    }
}

//! The values that a stored row could hold with other codes and the same scales.
//!
//! ```text
//! value = origin + step · level(code)
//! ```

use super::decoder::{Decoder, StoredRows};
use super::encoders::{self, Encoder};
use super::grids;
use super::i_quants::IQ4_LEVELS;
use super::scaling::Scaling;
use super::types::GgmlType;

/// Neighbouring values that share their scale in every type here.
pub const SCALE_GROUP: usize = 16;
/// Neighbouring values that get their codes together in a grid type.
pub const GRID_RUN: usize = 8;

#[derive(Clone, Copy)]
pub enum Levels {
    /// A code is its own level, from 0 to `top`.
    Even { top: u16 },
    /// A code is an index into these ascending levels.
    Uneven(&'static [f32; 16]),
    /// A code is the index of the value's point, with [`encoders::MINUS`] if the value is negative.
    Grid(PointGrid),
}

#[derive(Clone, Copy)]
pub struct PointGrid {
    /// Magnitudes, without signs.
    pub coordinates: &'static [i8], // (points, point_len)
    pub point_len: usize,
    /// Whether each run must have an even number of negative values.
    pub has_even_signs: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct GroupScale {
    pub origin: f32,
    pub step: f32,
}

#[derive(Clone, Copy)]
pub struct Codebook {
    pub levels: Levels,
    pub scaling: Scaling,
    decoder: Decoder,
    encode_block: Encoder,
}

impl Codebook {
    /// Gives `None` for a type whose codes cannot be written.
    pub fn of(ty: GgmlType) -> Option<Self> {
        const EVEN_SIGNS: bool = true;
        let even = |bits: u32| Levels::Even {
            top: (1 << bits) - 1,
        };
        let (levels, encode_block): (Levels, Encoder) = match ty {
            GgmlType::Q4_0 => (even(4), encoders::q4_0),
            GgmlType::Q4_1 => (even(4), encoders::q4_1),
            GgmlType::Q5_0 => (even(5), encoders::q5_0),
            GgmlType::Q5_1 => (even(5), encoders::q5_1),
            GgmlType::Q8_0 => (Levels::Even { top: 254 }, encoders::q8_0),
            GgmlType::Q2_K => (even(2), encoders::q2_k),
            GgmlType::Q3_K => (even(3), encoders::q3_k),
            GgmlType::Q4_K => (even(4), encoders::q4_k),
            GgmlType::Q5_K => (even(5), encoders::q5_k),
            GgmlType::Q6_K => (even(6), encoders::q6_k),
            GgmlType::IQ4_NL => (Levels::Uneven(&IQ4_LEVELS), encoders::q4_0),
            GgmlType::IQ4_XS => (Levels::Uneven(&IQ4_LEVELS), encoders::iq4_xs),
            GgmlType::IQ2_XXS => (grid(&grids::IQ2_XXS, EVEN_SIGNS), encoders::iq2_xxs),
            GgmlType::IQ2_XS => (grid(&grids::IQ2_XS, EVEN_SIGNS), encoders::iq2_xs),
            GgmlType::IQ2_S => (grid(&grids::IQ2_S, !EVEN_SIGNS), encoders::iq2_s),
            GgmlType::IQ3_XXS => (grid(&grids::IQ3_XXS, EVEN_SIGNS), encoders::iq3_xxs),
            GgmlType::IQ3_S => (grid(&grids::IQ3_S, !EVEN_SIGNS), encoders::iq3_s),
            _ => return None,
        };
        Some(Self {
            levels,
            scaling: Scaling::of(ty)?,
            decoder: Decoder::new(ty).ok()?,
            encode_block,
        })
    }

    /// The same for `refine`, to which new codes in 8 bits are not worth a pass.
    pub fn for_refining(ty: GgmlType) -> Option<Self> {
        Self::of(ty).filter(|_| ty != GgmlType::Q8_0)
    }

    pub fn ty(&self) -> GgmlType {
        self.decoder.ty
    }

    /// The types that `refine` rounds.
    pub fn types() -> impl Iterator<Item = GgmlType> {
        let all = GgmlType::ALL.iter().copied();
        all.filter(|&ty| Self::for_refining(ty).is_some())
    }

    /// Neighbouring values that get their codes together.
    pub fn run_len(&self) -> usize {
        match self.levels {
            Levels::Grid(_) => GRID_RUN,
            _ => 1,
        }
    }

    pub fn decode(&self, row: &[u8], values: &mut [f32]) {
        StoredRows::new(self.decoder, row, values.len()).decode(0..1, 0..values.len(), values);
    }

    /// Gives a stored row one code for each value, and leaves its scales as they are.
    pub fn encode(&self, codes: &[u16], row: &mut [u8]) {
        let ty = self.decoder.ty;
        let blocks = row.chunks_exact_mut(ty.block_bytes());
        for (codes, block) in codes.chunks_exact(ty.block_len()).zip(blocks) {
            (self.encode_block)(codes, block);
        }
    }

    /// Finds the scale of each group of a stored row. It decodes a copy of the row with known codes, so that
    /// only the decoders need to know where scales are stored.
    pub fn scales(&self, row: &[u8], width: usize) -> Vec<GroupScale> {
        let mut copy = row.to_vec();
        let mut values = vec![0.0; width];
        let mut first_of_groups = |code: u16| -> Vec<f32> {
            self.encode(&vec![code; width], &mut copy);
            self.decode(&copy, &mut values);
            values.iter().step_by(SCALE_GROUP).copied().collect()
        };
        let lowest = first_of_groups(0);
        let lowest_level = match self.levels {
            Levels::Even { top } => {
                let between = |(&origin, highest): (&f32, f32)| GroupScale {
                    origin,
                    step: (highest - origin) / f32::from(top),
                };
                return lowest
                    .iter()
                    .zip(first_of_groups(top))
                    .map(between)
                    .collect();
            }
            Levels::Uneven(levels) => levels[0],
            Levels::Grid(grid) => f32::from(grid.coordinates[0]),
        };
        let through_zero = |value: &f32| GroupScale {
            origin: 0.0,
            step: value / lowest_level,
        };
        lowest.iter().map(through_zero).collect()
    }
}

fn grid<const LEN: usize>(points: &'static [[i8; LEN]], has_even_signs: bool) -> Levels {
    Levels::Grid(PointGrid {
        coordinates: points.as_flattened(),
        point_len: LEN,
        has_even_signs,
    })
}

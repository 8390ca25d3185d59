//! The uneven levels that the codes of ik_llama.cpp's K-quants stand for.
//!
//! ```text
//! value = scale × (levels[code] + shift)    if the bit of the value's group asks for the shift
//! value = scale × levels[code]              otherwise
//! ```

use crate::quant::i_quants::IQ4_LEVELS;

pub struct ShiftableLevels<const N: usize> {
    levels: [f32; N],
    shift: f32,
}

impl<const N: usize> ShiftableLevels<N> {
    #[inline(always)]
    pub fn look_up(&self, codes: &[u8], is_shifted: bool, scale: f32, out: &mut [f32]) {
        let shift = f32::from(is_shifted) * self.shift;
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = scale * (self.levels[usize::from(code) % N] + shift);
        }
    }
}

pub static IQ2: ShiftableLevels<4> = ShiftableLevels {
    levels: [-31., -13., 1., 17.],
    shift: 5.,
};

pub static IQ3: ShiftableLevels<8> = ShiftableLevels {
    levels: [-63., -40., -23., -10., 1., 13., 28., 47.],
    shift: 4.,
};

pub static IQ4: ShiftableLevels<16> = ShiftableLevels {
    levels: IQ4_LEVELS,
    shift: 4.,
};

pub static IQ5: ShiftableLevels<32> = ShiftableLevels {
    levels: [
        -126., -114., -103., -92., -83., -74., -65., -57., -50., -43., -36., -30., -24., -18.,
        -12., -6., -1., 5., 11., 17., 23., 29., 36., 43., 51., 59., 68., 77., 87., 97., 109., 121.,
    ],
    shift: 2.,
};

/// ik_llama.cpp quantizes and multiplies with these. Its own decoder takes a cubic curve through
/// them instead.
pub static IQ6: ShiftableLevels<64> = ShiftableLevels {
    levels: [
        -127., -121., -115., -109., -104., -98., -93., -88., -84., -79., -74., -70., -66., -62.,
        -58., -54., -51., -47., -44., -40., -37., -34., -31., -28., -25., -22., -19., -16., -13.,
        -11., -8., -5., -2., 0., 3., 6., 9., 12., 14., 17., 20., 23., 27., 30., 33., 36., 40., 44.,
        47., 51., 55., 59., 63., 68., 72., 77., 82., 87., 92., 98., 103., 109., 115., 121.,
    ],
    shift: 1.,
};

/// A code of IQ2_KL stands for two neighbouring values. These are 32 of the 64 pairs of the 3-bit
/// levels.
#[rustfmt::skip]
pub static IQ2_PAIRS: [[f32; 2]; 32] = [
    [-63., -23.], [-63., 13.],
    [-40., -63.], [-40., -10.], [-40., 13.], [-40., 47.],
    [-23., -40.], [-23., -23.], [-23., 1.], [-23., 13.], [-23., 28.],
    [-10., -63.], [-10., 1.], [-10., 13.], [-10., 47.],
    [1., -23.], [1., -10.], [1., 1.], [1., 13.], [1., 28.],
    [13., -40.], [13., -23.], [13., -10.], [13., 1.], [13., 13.],
    [28., -63.], [28., -23.], [28., 1.], [28., 28.], [28., 47.],
    [47., -23.], [47., 13.],
];

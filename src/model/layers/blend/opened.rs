//! What a sublayer has made of the streams before its operator runs.

use crate::kernels::Matrix;

pub struct Opened {
    pub x: Matrix, // (rows, width)
    /// The operator's result joins the streams by these.
    pub factors: Matrix, // (rows, factors)
}

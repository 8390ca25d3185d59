//! The approximate functions keep their documented errors.

use crate::kernels::math;

#[test]
fn exp_is_as_exact_as_documented() {
    for x in (-60_000..80_000).map(|step| step as f32 / 1000.0) {
        assert!(
            (f64::from(math::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7,
            "{x}"
        );
    }
    assert!(math::exp(f32::NAN).is_nan());
}

#[test]
fn the_quick_softplus_keeps_its_bound() {
    for x in (-60_000..100_000).map(|thousandths| thousandths as f32 / 1000.0) {
        let exact = f64::from(x).exp().ln_1p();
        assert!(
            (f64::from(math::quick_softplus(x)) / exact - 1.0).abs() < 1e-6,
            "{x}"
        );
    }
    assert!(math::quick_softplus(f32::NAN).is_nan());
}

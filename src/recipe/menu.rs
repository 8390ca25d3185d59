//! The types that are worth offering to tensors that must share one.

use super::knapsack::Offer;
use super::pins::TypePolicy;
use super::subject::Subject;
use crate::quant::GgmlType;

/// One type for all the tensors, with their total size and cost.
pub struct TypeOffer {
    pub ty: GgmlType,
    pub offer: Offer,
    /// The sum of the tensors' relative errors in this type.
    error: f64,
}

/// Returns the types that suit all of these tensors, by rising size.
pub fn offers(tensors: &[Subject], policy: &TypePolicy) -> Vec<TypeOffer> {
    let types_of = |tensor: &Subject| tensor.types(policy.palette_for(tensor.name));
    let suitable: Vec<_> = tensors.iter().map(types_of).collect();
    let offer_of = |ty: GgmlType| {
        let mut total = TypeOffer {
            ty,
            offer: Offer::default(),
            error: 0.0,
        };
        for (tensor, types) in tensors.iter().zip(&suitable) {
            let &(_, error) = types.iter().find(|(own, _)| *own == ty)?;
            total.offer.bytes += tensor.bytes_as(ty);
            total.offer.cost += tensor.cost(ty, error, policy.palette.quantizer());
            total.error += error;
        }
        Some(total)
    };
    let mut offers: Vec<_> = suitable[0]
        .iter()
        .filter_map(|&(ty, _)| offer_of(ty))
        .collect();
    offers.sort_by(|a, b| {
        let by_size = a.offer.bytes.cmp(&b.offer.bytes);
        by_size.then(a.error.total_cmp(&b.error))
    });
    offers
}

/// Leaves out each offer that another beats in both size and cost.
pub fn drop_beaten(offers: &mut Vec<TypeOffer>) {
    // The weights' error is compared first, because a type must not win through a rounding that
    // only CPUs do.
    offers.dedup_by(|larger, kept| larger.error >= kept.error);
    offers.dedup_by(|larger, kept| larger.offer.cost >= kept.offer.cost);
}

//! From the weights that an operator names to the parts of a kernel's product.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use super::source::WeightSource;
use super::viewpoint::{Alteration, Viewpoint};
use crate::kernels::{Part, Route};
use crate::model::weight::Weight;

/// One matrix of a weight, and the rows that go through it.
pub struct Multiplication<'a> {
    pub weight: &'a Weight,
    /// In a gated MLP, the activated result of `weight` is multiplied with the result of this.
    pub up: Option<&'a Weight>,
    pub matrix: usize,
    pub routes: Vec<Route>,
    /// The results start at this column.
    pub column: usize,
}

/// A multiplication with the viewpoint's answers for its weights.
pub struct Viewed<'a> {
    multiplication: &'a Multiplication<'a>,
    alteration: Option<Box<dyn Alteration + 'a>>,
    up_alteration: Option<Box<dyn Alteration + 'a>>,
}

/// Those rows of a multiplication that see the same weights.
pub struct Variant<'a> {
    pub source: WeightSource<'a>,
    pub up: Option<WeightSource<'a>>,
    pub routes: Cow<'a, [Route]>,
    column: usize,
}

impl<'a> Multiplication<'a> {
    /// Sends consecutive rows through a dense weight, to the rows of the result from `first_output` on.
    pub fn of_rows(weight: &'a Weight, inputs: Range<usize>, first_output: usize) -> Self {
        let route = |(input, output)| Route {
            input: input as u32,
            output: output as u32,
            weight: 1.0,
        };
        let routes = inputs.zip(first_output..).map(route).collect();
        Self {
            weight,
            up: None,
            matrix: 0,
            routes,
            column: 0,
        }
    }

    pub fn viewed_from(&'a self, viewpoint: &'a dyn Viewpoint) -> Viewed<'a> {
        Viewed {
            multiplication: self,
            alteration: viewpoint.alteration(self.weight, self.matrix),
            up_alteration: self.up.and_then(|up| viewpoint.alteration(up, self.matrix)),
        }
    }
}

impl Viewed<'_> {
    /// Divides the rows by the weights that they see. `origins` gives each input row's row of the stream.
    pub fn variants(&self, origins: &[u32]) -> Vec<Variant<'_>> {
        let Multiplication {
            weight,
            up,
            matrix,
            ref routes,
            column,
        } = *self.multiplication;
        let source = WeightSource {
            weight,
            matrix,
            alteration: self.alteration.as_deref(),
        };
        let up = up.map(|weight| WeightSource {
            weight,
            matrix,
            alteration: self.up_alteration.as_deref(),
        });
        if self.alteration.is_none() && self.up_alteration.is_none() {
            return vec![Variant {
                source,
                up,
                routes: Cow::Borrowed(routes),
                column,
            }];
        }

        let mut variants = BTreeMap::new();
        for route in routes {
            let stream_row = origins[route.input as usize] as usize;
            let source = source.as_seen_by(stream_row);
            let up = up.map(|up| up.as_seen_by(stream_row));
            let which_are_altered = (
                up.map(|up| up.alteration.is_some()),
                source.alteration.is_some(),
            );
            let empty = || Variant {
                source,
                up,
                routes: Cow::Owned(vec![]),
                column,
            };
            variants
                .entry(which_are_altered)
                .or_insert_with(empty)
                .routes
                .to_mut()
                .push(*route);
        }
        variants.into_values().collect()
    }
}

impl Variant<'_> {
    pub fn part(&self) -> Part<'_> {
        Part {
            factor: self.source.factor(),
            up: self.up.as_ref().map(WeightSource::factor),
            routes: &self.routes,
            column: self.column,
            exact: self.source.weight.is_exact,
        }
    }
}

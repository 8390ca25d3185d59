//! One trip of some sequences through the model. Every weight product goes through [`Pass::multiply`], which
//! records its input and applies probes, so no architecture can forget either.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use super::coarse::Coarse;
use super::input::{Input, Run};
use super::source::Source;
use super::squares::Squares;
use super::stream::{Batch, Sequences};
use super::weight::Weight;
use super::{Model, Site};
use crate::gguf::FileChanged;
use crate::gguf::Pager;
use crate::kernels::{
    Arithmetic, Attention, Finish, HeadLayout, HeadSource, Kernel, Matrix, Part, Product,
    ProductError, Route,
};

/// How passes compute. None of it but the arithmetic changes their results.
#[derive(Clone, Copy)]
pub struct Engine<'a> {
    pub kernel: Kernel,
    pub arithmetic: Arithmetic,
    /// The most rows that go through a mixer or a dense FFN at once.
    pub batch_rows: usize,
    pub stop: &'a AtomicBool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    Stopped,
    /// NaN or infinity in a tensor's weights, or else in its input.
    NotFinite {
        tensor: String,
        in_weights: bool,
        sequence: usize,
    },
    /// The model's file is no longer what was opened.
    Changed(FileChanged),
}

impl Halt {
    /// Work counts only once this has passed after it.
    pub fn if_changed(model: &Model) -> Result<(), Self> {
        model.gguf.check_unchanged().map_err(Self::Changed)
    }

    /// Gives the sequence its number outside the pass.
    pub fn renumbered(mut self, number: impl FnOnce(usize) -> usize) -> Self {
        if let Self::NotFinite { sequence, .. } = &mut self {
            *sequence = number(*sequence);
        }
        self
    }
}

pub trait Watcher: Send {
    /// Shows the inputs at a site. `row` takes a row of the stream, and may have nothing for it yet.
    fn input<'a>(
        &mut self,
        _site: Site,
        _rows: Range<usize>,
        _row: &(dyn Fn(usize) -> Option<&'a [f32]> + Sync),
    ) {
    }

    /// These of the layer's experts, on a scale from 0 to 1, run next.
    fn start_experts(&mut self, shares: Range<f64>);
}

pub struct Pass<'a> {
    pub engine: Engine<'a>,
    pub sequences: &'a Sequences,
    pub pager: &'a Pager,
    /// One per slot, or none if nothing is recorded.
    pub squares: &'a mut [Squares],
    pub watcher: Option<&'a mut dyn Watcher>,
    pub coarse: Option<&'a mut Coarse>,
}

/// One matrix of a weight and the rows that go through it.
pub(super) struct Job<'a> {
    pub weight: &'a Weight,
    pub up: Option<&'a Weight>,
    pub matrix: usize,
    pub routes: Vec<Route>,
    pub column: usize,
}

pub(super) fn routes(inputs: Range<usize>, first_output: usize) -> Vec<Route> {
    let route = |(input, output)| Route {
        input: input as u32,
        output: output as u32,
        weight: 1.0,
    };
    inputs.zip(first_output..).map(route).collect()
}

impl<'a> Pass<'a> {
    /// A pass that records nothing.
    pub fn new(engine: Engine<'a>, sequences: &'a Sequences, pager: &'a Pager) -> Self {
        Self {
            engine,
            sequences,
            pager,
            squares: &mut [],
            watcher: None,
            coarse: None,
        }
    }

    pub fn batches(&self) -> Vec<Batch> {
        self.sequences.batches(self.engine.batch_rows)
    }

    /// `values` holds the stream's `rows`.
    pub(super) fn input(&mut self, site: Site, values: Matrix, rows: &Range<usize>) -> Input {
        if let Some(watcher) = &mut self.watcher {
            watcher.input(site, rows.clone(), &|row| {
                Some(values.row(row - rows.start))
            });
        }
        let runs = vec![Run {
            matrix: 0,
            rows: 0..rows.len(),
        }];
        self.stacked_input(
            site,
            values,
            runs,
            (rows.start as u32..rows.end as u32).collect(),
        )
    }

    /// Lets an input of all rows serve another site too.
    pub(super) fn reuse(&mut self, input: &mut Input, site: Site) {
        if let (Some(watcher), Ok(operand), true) =
            (&mut self.watcher, &input.operand, input.site != site)
        {
            watcher.input(site, 0..input.rows(), &|row| {
                Some(operand.values().row(row))
            });
        }
        input.site = site;
    }

    pub(super) fn stacked_input(
        &self,
        site: Site,
        values: Matrix,
        runs: Vec<Run>,
        origins: Vec<u32>,
    ) -> Input {
        Input::new(
            site,
            values,
            runs,
            origins,
            self.sequences,
            self.engine.arithmetic,
        )
    }

    /// The products with several weights, side by side.
    pub(super) fn project<'w>(
        &mut self,
        input: &Input,
        weights: impl IntoIterator<Item = &'w Weight>,
    ) -> Result<Matrix, Halt> {
        let (mut jobs, mut column) = (vec![], 0);
        for weight in weights {
            jobs.push(Job {
                weight,
                up: None,
                matrix: 0,
                routes: routes(0..input.rows(), 0),
                column,
            });
            column += weight.rows;
        }
        let mut result = Matrix::new(input.rows(), column);
        self.multiply(input, &jobs, Finish::Store, &mut result)?;
        Ok(result)
    }

    /// Attention within each sequence of the batch.
    pub(super) fn attend(
        &self,
        shape: Attention,
        batch: &Batch,
        source: &impl HeadSource,
        layout: HeadLayout,
    ) -> Result<Matrix, Halt> {
        shape
            .run(
                self.engine.kernel,
                &batch.sequences,
                source,
                layout,
                self.engine.stop,
            )
            .ok_or(Halt::Stopped)
    }

    /// Records the input of a product whose result nothing needs.
    pub(super) fn skip(&mut self, input: &Input, weight: &Weight) -> Result<(), Halt> {
        let job = |run: &Run| Job {
            weight,
            up: None,
            matrix: run.matrix,
            routes: vec![],
            column: 0,
        };
        self.multiply(
            input,
            &input.runs.iter().map(job).collect::<Vec<_>>(),
            Finish::Store,
            &mut Matrix::new(0, 0),
        )
    }

    pub(super) fn multiply(
        &mut self,
        input: &Input,
        jobs: &[Job],
        finish: Finish,
        result: &mut Matrix,
    ) -> Result<(), Halt> {
        let Some(first) = jobs.first() else {
            return Ok(());
        };
        let operand = input
            .operand
            .as_ref()
            .map_err(|&sequence| Halt::NotFinite {
                tensor: first.weight.name.to_string(),
                in_weights: false,
                sequence,
            })?;
        self.record(input, jobs);

        let variants: Vec<_> = jobs
            .iter()
            .flat_map(|job| self.variants(input, job))
            .collect();
        let parts: Vec<_> = variants.iter().map(Variant::part).collect();
        let (kernel, stop) = (self.engine.kernel, self.engine.stop);
        Product {
            kernel,
            operand,
            parts: &parts,
            finish,
            stop,
        }
        .run(result)
        .map_err(|error| match error {
            ProductError::Stopped => Halt::Stopped,
            ProductError::NonFiniteWeights { part, in_up } => {
                let Variant {
                    source, up, routes, ..
                } = &variants[part];
                let tensor = up
                    .as_ref()
                    .filter(|_| in_up)
                    .unwrap_or(source)
                    .weight
                    .name
                    .to_string();
                let sequence = self.sequences.owners
                    [input.origins[routes[0].input as usize] as usize]
                    as usize;
                Halt::NotFinite {
                    tensor,
                    in_weights: true,
                    sequence,
                }
            }
        })?;
        for Variant { source, up, .. } in &variants {
            std::iter::once(source)
                .chain(up)
                .for_each(|source| self.note_damage(source));
        }
        Ok(())
    }

    /// Reads columns from `start` on of the table's row `index(row)`, for the stream's `rows`.
    pub(super) fn look_up(
        &mut self,
        table: &Weight,
        columns: Range<usize>,
        rows: Range<usize>,
        index: impl Fn(usize) -> usize + Sync,
    ) -> Matrix {
        let (exact, coarse_rows) = (Source::new(table, 0, self.pager), self.coarse_rows(table));
        let coarse = (!coarse_rows.is_empty()).then(|| self.coarse_source(table, 0));
        let result = Matrix::from_rows(rows.len(), columns.len(), |row, out| {
            let source = coarse
                .as_ref()
                .filter(|_| coarse_rows.contains(&(rows.start + row)));
            source
                .unwrap_or(&exact)
                .look_up(index(rows.start + row), columns.start, out);
        });
        // The damage is that of the clean sequences' rows, whichever of their copies this call is for.
        if let (Some(source), Some(probes)) = (coarse, &mut self.coarse)
            && !probes.damage_by_tensor.contains_key(&table.tensor)
        {
            let mut row = vec![0.0; columns.len()];
            (0..probes.clean_rows)
                .for_each(|clean| source.look_up(index(clean), columns.start, &mut row));
            probes
                .damage_by_tensor
                .extend(source.damage().map(|damage| (table.tensor, damage)));
        }
        result
    }

    fn record(&mut self, input: &Input, jobs: &[Job]) {
        let observed = self
            .coarse
            .as_ref()
            .map_or(usize::MAX, |coarse| coarse.clean_rows);
        let mut seen_by_slot = BTreeMap::new();
        for job in jobs {
            for weight in std::iter::once(job.weight).chain(job.up) {
                let Some(slot) = weight
                    .slot
                    .filter(|_| weight.is_recorded && !self.squares.is_empty())
                else {
                    continue;
                };
                let seen = seen_by_slot
                    .entry(slot)
                    .or_insert_with(|| vec![None; weight.matrices]);
                seen[job.matrix] = if input.site == Site::Experts {
                    input.seen_on_routes(&job.routes, observed)
                } else {
                    let run = input.runs.iter().find(|run| run.matrix == job.matrix);
                    run.and_then(|run| input.seen_in_run(run, observed))
                };
            }
        }
        for (slot, seen) in seen_by_slot {
            self.squares[slot].add(&seen);
        }
    }

    fn coarse_rows(&self, weight: &Weight) -> Range<usize> {
        let rows = self
            .coarse
            .as_ref()
            .and_then(|coarse| coarse.rows_by_tensor.get(&weight.tensor));
        rows.cloned().unwrap_or_default()
    }

    /// The clean rows come first, so their squares are known by the time that a probe's rows need them.
    fn coarse_source<'w>(&self, weight: &'w Weight, matrix: usize) -> Source<'w>
    where
        'a: 'w,
    {
        let squares = weight.slot.and_then(|slot| self.squares.get(slot));
        let importance = squares
            .map(|squares| squares.importance(matrix))
            .unwrap_or_default();
        Source::new(weight, matrix, self.pager).coarse(importance)
    }

    fn note_damage(&mut self, source: &Source) {
        let Weight {
            tensor, first_row, ..
        } = *source.weight;
        if let (Some(coarse), Some(damage)) = (&mut self.coarse, source.damage())
            && coarse.counted.insert((tensor, source.matrix, first_row))
        {
            *coarse.damage_by_tensor.entry(tensor).or_default() += damage;
        }
    }

    /// Divides a job's rows by which of its weights they see coarsely.
    fn variants<'w>(&self, input: &Input, job: &Job<'w>) -> Vec<Variant<'w>>
    where
        'a: 'w,
    {
        let coarse_rows = [
            self.coarse_rows(job.weight),
            job.up.map(|up| self.coarse_rows(up)).unwrap_or_default(),
        ];
        let mut routes_by_kind: [Vec<Route>; 4] = Default::default();
        if coarse_rows.iter().all(Range::is_empty) {
            routes_by_kind[0].clone_from(&job.routes);
        } else {
            for route in &job.routes {
                let is_coarse = |rows: &Range<usize>| {
                    usize::from(rows.contains(&(input.origins[route.input as usize] as usize)))
                };
                routes_by_kind[is_coarse(&coarse_rows[0]) + 2 * is_coarse(&coarse_rows[1])]
                    .push(*route);
            }
        }
        let source = |weight, is_coarse| match is_coarse {
            true => self.coarse_source(weight, job.matrix),
            false => Source::new(weight, job.matrix, self.pager),
        };
        let kinds = routes_by_kind
            .into_iter()
            .enumerate()
            .filter(|(_, routes)| !routes.is_empty());
        let variant = |(kind, routes)| {
            let up = job.up.map(|up| source(up, kind & 2 != 0));
            Variant {
                source: source(job.weight, kind & 1 != 0),
                up,
                routes,
                column: job.column,
            }
        };
        kinds.map(variant).collect()
    }
}

struct Variant<'a> {
    source: Source<'a>,
    up: Option<Source<'a>>,
    routes: Vec<Route>,
    column: usize,
}

impl Variant<'_> {
    fn part(&self) -> Part<'_> {
        let Self {
            source,
            up,
            routes,
            column,
        } = self;
        let (factor, up) = (source.factor(), up.as_ref().map(Source::factor));
        Part {
            factor,
            up,
            routes,
            column: *column,
            exact: source.weight.exact,
        }
    }
}

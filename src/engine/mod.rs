//! The one driver that takes waves of rows through a model's stages, with its memory plan, its reading
//! ahead and its checkpoints. What the waves are for is up to a [`Job`].

mod checkpoint;
mod driver;
mod memory;
mod placement;
mod plan;
mod read_ahead;
mod step;

pub use checkpoint::{
    ArrayReader, Checkpoints, DAMAGED, Identity, Snapshot, StoredCheckpoint, UNSET, open_checkpoint,
};
pub use driver::{Driver, Job, Wave, describe_halt};
pub use memory::Memory;
pub use placement::{Nodes, allowed_cpus};
pub use plan::{Needs, Plan, PlanOptions, even_share};
pub use step::{Hooks, Monitor, Step};

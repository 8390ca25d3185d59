//! The one driver that takes waves of rows through a model's stages, with its memory plan, its reading
//! ahead and its checkpoints. What the waves are for is up to a [`Job`].

mod checkpoint;
mod driver;
mod job;
mod memory;
mod needs;
mod placement;
mod plan;
mod read_ahead;
mod step;
mod system_files;

pub use checkpoint::container::{
    ArrayReader, DAMAGED, Identity, Snapshot, UNSET, open as open_checkpoint,
};
pub use checkpoint::keeper::{Checkpoints, OpenedCheckpoint};
pub use checkpoint::stored::StoredCheckpoint;
pub use driver::Driver;
pub use job::{Job, Wave};
pub use memory::Memory;
pub use needs::Needs;
pub use placement::{Nodes, allowed_cpus};
pub use plan::{Plan, PlanOptions};
pub use step::{Monitor, Seams, Step};

//! The GGUF container: a mapped reader that joins shards, and a writer.

mod encoding;
mod file;
mod header;
mod map;
mod metadata;
mod mistakes;
mod names;
mod pager;
mod shards;
mod tensor;
mod value;
mod writer;

pub use file::Gguf;
pub use header::{DEFAULT_ALIGNMENT, MAGIC};
pub use map::{FileChanged, LARGE_PAGE, Mapping, Span};
pub use metadata::Metadata;
pub use names::{layer_of, name_in_layer, split_layer, split_name};
pub use pager::Pager;
pub use shards::shard_suffix;
pub use tensor::Tensor;
pub use value::{Array, Value};
pub use writer::{TensorData, TensorInfo, header_len, write, write_in_turn};

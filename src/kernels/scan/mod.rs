//! Mixers that carry a state from each token to the next.

mod bands;
mod channel_delta;
mod delta;
mod selective;
mod softplus;
mod state_space;

pub use channel_delta::{ChannelDeltaRule, ChannelDeltaStep};
pub use delta::{DeltaRule, DeltaStep};
pub use selective::{SelectiveScan, SelectiveStep};
pub use softplus::quick_softplus;
pub use state_space::{StateSpaceScan, StateSpaceStep};

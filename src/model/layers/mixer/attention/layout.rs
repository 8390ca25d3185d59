//! Where things lie in a row of the projections' result: the queries, the keys, the values, and a gate's own rows.

use crate::model::spec::{AttentionGate, AttentionSpec, KvSharing, Projections};

impl AttentionSpec {
    pub(super) fn value_len(&self) -> usize {
        self.value_len.unwrap_or(self.head_len)
    }

    /// A gate that follows its head's query is as long as that.
    pub(super) fn query_stride(&self) -> usize {
        if self.gate == Some(AttentionGate::AfterQuery) {
            2 * self.head_len
        } else {
            self.head_len
        }
    }

    pub(super) fn queries_len(&self) -> usize {
        self.heads * self.query_stride()
    }

    pub(super) fn keys_len(&self) -> usize {
        self.kv_heads * self.head_len
    }

    pub(super) fn values_len(&self) -> usize {
        self.kv_heads * self.value_len()
    }

    /// Counts the channels of all heads' results.
    pub(super) fn mixed_len(&self) -> usize {
        self.heads * self.value_len()
    }

    pub(super) fn first_value_column(&self) -> usize {
        match self.projections {
            Projections::KeysAsValues => self.queries_len(),
            Projections::Separate | Projections::Fused => self.queries_len() + self.keys_len(),
        }
    }

    pub(super) fn first_gate_column(&self) -> usize {
        if self.reuses_kv() {
            self.queries_len()
        } else {
            self.first_value_column() + self.values_len()
        }
    }

    pub(super) fn reuses_kv(&self) -> bool {
        matches!(self.kv_sharing, KvSharing::Reuses(_))
    }
}

//! The decoder: one block for all architectures, bound to a file's tensors.

mod architectures;
mod attention;
mod binder;
mod block;
mod coarse;
mod cost;
mod delta_net;
mod embedding;
mod experts;
mod feed_forward;
mod ffn;
mod head;
mod input;
mod keys;
mod latent;
mod norm;
mod pass;
mod rope;
mod router;
mod source;
mod squares;
mod stream;
mod weight;

use anyhow::{Context, Result, bail, ensure};

pub use crate::gguf::Pager;
pub use block::{Block, Residuals};
pub use coarse::{Coarse, Damage};
pub use cost::Cost;
pub use head::Head;
pub use input::Input;
pub use norm::Norm;
pub use pass::{Engine, Halt, Pass, Watcher};
pub use rope::{RopeOverrides, Scaling};
pub use squares::Squares;
pub use stream::{Sequences, Stream};

use self::architectures::{Architecture, Extra};
use self::attention::Sharing;
use self::binder::Binder;
use self::block::Mixer;
use self::embedding::Embedding;
use self::keys::Keys;
use self::rope::RopeTables;
use crate::gguf::{Gguf, Tensor};
use crate::kernels::Matrix;

/// A place in a block where weights take their input. Checkpoints rely on these names and their order.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Site {
    Mixer,
    QueryLatent,
    KvLatent,
    /// One input for each head of latent attention.
    Heads,
    /// The heads' results.
    Mixed,
    Ffn,
    Hidden,
    Router,
    Experts,
    ExpertHidden,
    Residual,
    LayerInput,
    /// Of a tensor outside the layers.
    Global,
}

/// The squared inputs of one weight, or of several that always see the same rows.
#[derive(Clone, Debug)]
pub struct Slot {
    /// Positions in the file.
    pub tensors: Vec<usize>,
    /// For the output, the number of layers.
    pub layer: usize,
    pub site: Site,
    pub width: usize,
    pub matrices: usize,
}

/// Why a tensor takes no part in the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unused {
    PredictionLayer,
    SharedKv,
    OtherModality,
}

#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// The length of a chunk.
    pub context: usize,
    pub rope: RopeOverrides,
    /// The output gets an entry if its tensor has this name.
    pub recorded_output: Option<String>,
}

pub struct Model {
    pub gguf: Gguf,
    pub architecture: &'static str,
    pub blocks: Vec<Block>,
    pub head: Head,
    pub slots: Vec<Slot>,
    pub unused: Vec<(usize, Unused)>,
    pub pager: Pager,
    pub context: usize,
    pub is_causal: bool,
    embedding: Embedding,
    shared_widths: Vec<usize>,
}

impl Model {
    /// Fails early on a file that is no model, or of an unknown architecture.
    pub fn check_kind(gguf: &Gguf) -> Result<()> {
        architecture_of(gguf).map(drop)
    }

    /// Checks every key and tensor that the forward pass needs, and reads only the small ones.
    pub fn bind(gguf: Gguf, options: &ModelOptions) -> Result<Self> {
        let architecture = architecture_of(&gguf)?;
        let keys = Keys {
            metadata: &gguf.metadata,
            prefix: architecture.name,
        };
        let stored_layers = keys.size("block_count", None)?;
        let predicting = keys
            .count("nextn_predict_layers")?
            .filter(|_| architecture.has(Extra::PredictionLayers));
        let layers = stored_layers.saturating_sub(predicting.unwrap_or(0));
        ensure!(
            layers > 0,
            "all of its layers are for next-token prediction"
        );
        let epsilon = if architecture.layer_norm {
            "attention.layer_norm_epsilon"
        } else {
            "attention.layer_norm_rms_epsilon"
        };
        let is_causal = keys.flag("attention.causal")?.unwrap_or(true);
        let mut binder = Binder {
            gguf: &gguf,
            architecture,
            keys,
            width: keys.size("embedding_length", None)?,
            epsilon: keys
                .number(epsilon)?
                .with_context(|| keys.missing(epsilon))?,
            is_causal,
            layers,
            layer: None,
            ropes: RopeTables::new(keys, architecture, options.context, options.rope)?,
            slots: vec![],
            claimed: vec![false; gguf.tensors().len()],
            unused: vec![],
        };

        let embedding = Embedding::bind(&mut binder, options.context)?;
        let mut blocks = vec![];
        for layer in 0..layers {
            binder.layer = Some(layer);
            blocks.push(Block::bind(&mut binder, layer, &embedding)?);
        }
        binder.layer = None;
        let head = Head::bind(
            &mut binder,
            &embedding.tokens,
            options.recorded_output.as_deref(),
        )?;
        binder.explain_the_rest(stored_layers)?;

        let (Binder { slots, unused, .. }, shared_widths) = (binder, shared_widths(&blocks)?);
        let (architecture, pager, context) = (
            architecture.name,
            Pager::new(gguf.mappings()),
            options.context,
        );
        Ok(Self {
            gguf,
            architecture,
            blocks,
            head,
            slots,
            unused,
            pager,
            context,
            is_causal,
            embedding,
            shared_widths,
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.embedding.tokens.rows
    }

    /// The tensors that take part in the forward pass, with their positions in the file.
    pub fn used_tensors(&self) -> impl Iterator<Item = (usize, &Tensor)> {
        let tensors = self.gguf.tensors().iter().enumerate();
        tensors.filter(|(index, _)| self.unused.iter().all(|(unused, _)| unused != index))
    }

    /// The widths of a stream's matrices.
    pub fn stream_widths(&self) -> impl Iterator<Item = usize> {
        std::iter::once(self.embedding.tokens.width).chain(self.shared_widths.iter().copied())
    }

    /// The stream that enters the first layer.
    pub fn embed(&self, pass: &mut Pass) -> Stream {
        let rows = pass.sequences.rows();
        let zeros = |&width: &usize| Matrix::from_rows(rows, width, |_, row| row.fill(0.0));
        Stream {
            residual: self.embedding.run(pass, 0..rows),
            shared: self.shared_widths.iter().map(zeros).collect(),
        }
    }

    /// The norm that the stream meets after `layer`.
    pub fn norm_after(&self, layer: usize) -> &Norm {
        self.blocks
            .get(layer + 1)
            .map_or(&self.head.norm, |next| &next.mixer_norm)
    }

    /// Of one layer, or of the head after the last.
    pub fn share_of_work(&self, layer: usize) -> f64 {
        let work = self
            .blocks
            .get(layer)
            .map_or(self.head.cost().work / 2.0, |block| {
                block.cost(self.context).work
            });
        work / self.cost().work
    }

    /// Of all layers, and of the head for the half of the rows that is scored.
    pub fn cost(&self) -> Cost {
        let head = Cost {
            work: self.head.cost().work / 2.0,
            ..self.head.cost()
        };
        let mut cost = self
            .blocks
            .iter()
            .fold(head, |cost, block| cost.then(block.cost(self.context)));
        cost.wave_bytes += self.stream_widths().map(Matrix::row_bytes).sum::<usize>();
        cost
    }
}

fn architecture_of(gguf: &Gguf) -> Result<&'static Architecture> {
    if gguf.metadata.str("general.type")? == Some("imatrix") {
        bail!("it is an importance matrix, not a model; to merge or convert it, use --in-file");
    }
    let name = gguf
        .metadata
        .str("general.architecture")?
        .context("key general.architecture is missing")?;
    let architecture = Architecture::named(name)?;
    ensure!(
        !gguf.tensors().is_empty(),
        "it holds no tensors, only a vocabulary"
    );
    Ok(architecture)
}

/// The widths of the keys and values that layers keep for later ones, which must agree with them.
fn shared_widths(blocks: &[Block]) -> Result<Vec<usize>> {
    let mut widths = vec![];
    for (layer, block) in blocks.iter().enumerate() {
        let Mixer::Attention(attention) = &block.mixer else {
            continue;
        };
        match attention.sharing {
            Sharing::None => {}
            Sharing::Keeps(_) => widths.push(attention.shared_width()),
            Sharing::Reuses(index) => ensure!(
                widths.get(index) == Some(&attention.shared_width()),
                "layer {layer} reuses keys and values of another size than its own"
            ),
        }
    }
    Ok(widths)
}

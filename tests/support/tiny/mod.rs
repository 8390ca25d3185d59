//! Small random models that llama.cpp loads, one for each architecture and tensor layout.
//!
//! `Tiny::new("qwen3moe").seed(2).layers(4).weights(GgmlType::Q8_0).build().write(&path)`
//!
//! Most are rows of `table.txt`. Those whose shapes its words cannot give are functions, in a file for each family.
//!
//! Every feature is set so that getting it wrong shows: norm weights are far from 1, windows are shorter than
//! a chunk, caps are low, and widths that may differ do.

mod builder;
mod deepseek;
mod delta_net;
mod f8;
mod gemma;
mod glm5_next;
mod parts;
mod qwen4;
mod recurrent;
mod sparse;
mod streams;
mod table;
mod windowed;

use std::fs;
use std::path::{Path, PathBuf};

use lim_imatrix::gguf::{self, Gguf, Metadata, TensorData, Value};
use lim_imatrix::quant::{Decoder, GgmlType, StoredRows, is_quantizable};

use super::random::Random;
use builder::Builder;

const USUAL_WIDTH: usize = 64;

/// One model.
#[derive(Clone, Copy)]
pub struct Case {
    name: &'static str,
    /// This is the usual number.
    layers: usize,
    width: usize,
    /// This many more layers are for next-token prediction.
    predictions: usize,
    description: Description,
    reference: Reference,
    /// Whether it is one of [`cases`].
    is_swept: bool,
}

#[derive(Clone, Copy)]
enum Description {
    Row(&'static table::Row),
    Function(fn(&mut Builder)),
}

/// What can give a case's stored result. A later build of llama.cpp will do too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// This build of llama.cpp is on conda-forge, so CI also runs it live.
    B9222,
    /// This build of llama.cpp has architectures and entries that b9222 lacks.
    B10572,
    /// The library of llama.cpp in llama-cpp-python 0.3.38, which is newer still.
    Library,
    /// The stored result is that of `transformers`.
    Transformers,
    /// There is no stored result, and a test of its own checks the case.
    None,
}

impl Case {
    const fn new(name: &'static str, layers: usize, describe: fn(&mut Builder)) -> Self {
        Self {
            name,
            layers,
            width: USUAL_WIDTH,
            predictions: 0,
            description: Description::Function(describe),
            reference: Reference::B9222,
            is_swept: true,
        }
    }

    const fn not_swept(self) -> Self {
        Self {
            is_swept: false,
            ..self
        }
    }

    const fn predicting(self) -> Self {
        Self {
            predictions: 1,
            ..self
        }
    }

    const fn checked_by(self, reference: Reference) -> Self {
        Self { reference, ..self }
    }
}

fn listed() -> impl Iterator<Item = Case> {
    let in_code = [
        windowed::CASES,
        deepseek::CASES,
        sparse::CASES,
        gemma::CASES,
        delta_net::CASES,
        recurrent::CASES,
        streams::CASES,
        glm5_next::CASES,
        qwen4::CASES,
        f8::CASES,
    ];
    table::cases().chain(in_code.into_iter().flatten().copied())
}

/// The one case that llama.cpp does not load. It computes the same function as `deepseek2-old`.
pub const IK_LAYOUT: &str = "deepseek2-ik";

/// The weights of `deepseek2-old` again, with a matrix per head.
pub const PER_HEAD_LAYOUT: &str = "deepseek2-heads";

/// A `deepseek2` that is large enough to take the paths of real models, with chunks of [`WIDE_CHUNK`] tokens. It
/// is too slow for the tests that go through all cases.
pub const WIDE: &str = "deepseek2-wide";
pub const WIDE_CHUNK: usize = 320;

/// The vocabulary is `<unk>`, `<s>`, `</s>`, the 256 bytes, a space and `<|im_start|>`.
pub const VOCABULARY_LEN: usize = 261;

pub fn all_cases() -> impl Iterator<Item = &'static str> {
    listed().map(|case| case.name)
}

/// The cases that slow tests go through. Each may have any depth and width, and the others only combine their
/// operators in other ways.
pub fn cases() -> impl Iterator<Item = &'static str> {
    listed().filter(|case| case.is_swept).map(|case| case.name)
}

pub fn checked_by(reference: Reference) -> impl Iterator<Item = &'static str> {
    listed()
        .filter(move |case| case.reference == reference)
        .map(|case| case.name)
}

pub fn with_stored_results() -> impl Iterator<Item = &'static str> {
    [Reference::B9222, Reference::B10572, Reference::Library]
        .into_iter()
        .flat_map(checked_by)
}

/// Lines of random words. Each of the `len` characters is one token, and `<s>` goes in front.
pub fn text(seed: u64, len: usize) -> String {
    const INNER: &[u8] =
        b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.,       \n";
    let mut random = Random::new(seed, "text");
    (1..=len)
        .map(|place| {
            if place == len {
                '.'
            } else {
                INNER[random.below(INNER.len())].into()
            }
        })
        .collect()
}

/// Does the same with six letters. A random model's inputs have little in common, unless they come from few tokens.
pub fn text_of_few_letters(seed: u64, len: usize) -> String {
    let letter = |byte: u8| char::from(b'a' + byte % 6);
    text(seed, len).bytes().map(letter).collect()
}

/// The choices for one model.
#[derive(Clone, Copy)]
pub struct Tiny {
    description: Description,
    seed: u64,
    layers: usize,
    predictions: usize,
    predictions_have_own_ends: bool,
    width: usize,
    ffn: Option<usize>,
    weights: GgmlType,
}

impl Tiny {
    /// `case` is one of [`all_cases`], or [`WIDE`].
    pub fn new(case: &str) -> Self {
        let wide = Case {
            width: 1024,
            ..Case::new(WIDE, 2, deepseek::wide)
        };
        let found = listed().chain([wide]).find(|known| known.name == case);
        let found = found.unwrap_or_else(|| panic!("there is no tiny model named {case}"));
        Self {
            description: found.description,
            seed: 1,
            layers: found.layers,
            predictions: found.predictions,
            predictions_have_own_ends: false,
            width: found.width,
            ffn: None,
            weights: GgmlType::F32,
        }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Layers that run. Some cases have one more, for next-token prediction.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Layers for next-token prediction. With `own_ends` each has its own embedding, last norm and head.
    pub fn predictions(self, predictions: usize, own_ends: bool) -> Self {
        Self {
            predictions,
            predictions_have_own_ends: own_ends,
            ..self
        }
    }

    /// The width of the residual stream, a multiple of 32. K-quants need 256.
    pub fn width(self, width: usize) -> Self {
        Self { width, ..self }
    }

    /// The width of dense FFNs, which is otherwise 32 more than the stream's.
    pub fn ffn(self, ffn: usize) -> Self {
        Self {
            ffn: Some(ffn),
            ..self
        }
    }

    /// F32, F16, BF16 or Q8_0. Routers and vectors stay F32, and rows that Q8_0 does not fit become F16.
    pub fn weights(self, weights: GgmlType) -> Self {
        Self { weights, ..self }
    }

    pub fn build(self) -> Model {
        let mut builder = Builder::new(self);
        match self.description {
            Description::Row(row) => row.describe(&mut builder),
            Description::Function(describe) => describe(&mut builder),
        }
        builder.finish()
    }
}

/// A model in memory, open to damage before it is written.
#[derive(Clone)]
pub struct Model {
    pub metadata: Metadata,
    pub tensors: Vec<TensorData<'static>>,
}

impl Model {
    pub fn read(path: &Path) -> Self {
        let file = Gguf::open(path).unwrap();
        let tensors = file.tensors().iter().map(|tensor| TensorData {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            ty: tensor.ty,
            bytes: tensor.data.bytes().to_vec().into(),
        });
        Self {
            metadata: file.metadata.clone(),
            tensors: tensors.collect(),
        }
    }

    pub fn tensor_mut(&mut self, name: &str) -> &mut TensorData<'static> {
        let found = self.tensors.iter_mut().find(|tensor| tensor.name == name);
        found.unwrap_or_else(|| panic!("there is no tensor {name}"))
    }

    /// Changes the values of an F32 tensor.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut [f32])) {
        let tensor = self.tensor_mut(name);
        assert_eq!(tensor.ty, GgmlType::F32);
        let mut values = values_of(tensor);
        change(&mut values);
        *tensor = TensorData::from_f32(name, &tensor.shape, values);
    }

    /// Rounds every F32 tensor that a quantizer would, and whose rows fit, to the nearest levels of `ty`.
    pub fn quantized(&self, ty: GgmlType) -> Self {
        let mut copy = self.clone();
        for tensor in &mut copy.tensors {
            let fits = tensor.ty == GgmlType::F32 && ty.row_bytes(tensor.shape[0]).is_some();
            if fits && is_quantizable(&tensor.name, &tensor.shape) {
                tensor.bytes = builder::encode(ty, &values_of(tensor)).into();
                tensor.ty = ty;
            }
        }
        copy
    }

    /// Turns every tensor of weights into F32.
    pub fn decoded(mut self) -> Self {
        for tensor in self
            .tensors
            .iter_mut()
            .filter(|tensor| Decoder::new(tensor.ty).is_ok())
        {
            let width = tensor.shape[0];
            let mut values = vec![0.0; tensor.shape.iter().product()];
            let rows = StoredRows::new(Decoder::new(tensor.ty).unwrap(), &tensor.bytes, width);
            rows.decode(0..values.len() / width, 0..width, &mut values);
            *tensor = TensorData::from_f32(&tensor.name, &tensor.shape, values);
        }
        self
    }

    /// Byte-level BPE with DeepSeek-V3's rule, in which a space merges with a tilde and nothing else merges.
    pub fn with_deepseek_vocabulary(mut self) -> Self {
        let tokens = ('!'..='~')
            .map(String::from)
            .chain(["Ġ", "Ġ~"].map(String::from));
        self.metadata.set("tokenizer.ggml.model", "gpt2");
        self.metadata.set("tokenizer.ggml.pre", "deepseek-v3");
        self.metadata
            .set("tokenizer.ggml.tokens", Value::from_iter(tokens));
        self.metadata
            .set("tokenizer.ggml.merges", Value::from_iter(["Ġ ~"]));
        self.metadata.remove("tokenizer.ggml.token_type");
        self
    }

    /// The same model under another name of its architecture.
    pub fn renamed(mut self, architecture: &str) -> Self {
        let old_prefix = format!("{}.", self.architecture());
        let mut metadata = Metadata::default();
        for (key, value) in self.metadata.iter() {
            match key.strip_prefix(&old_prefix) {
                Some(rest) => metadata.set(format!("{architecture}.{rest}"), value.clone()),
                None => metadata.set(key, value.clone()),
            };
        }
        metadata.set("general.architecture", architecture);
        self.metadata = metadata;
        self
    }

    pub fn architecture(&self) -> &str {
        self.metadata.str("general.architecture").unwrap().unwrap()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![];
        gguf::write(&mut bytes, &self.metadata, &self.tensors).unwrap();
        bytes
    }

    pub fn write(&self, path: &Path) {
        fs::write(path, self.bytes()).unwrap();
    }

    /// Writes `PREFIX-00001-of-0000N.gguf` and so on. The first shard holds the keys and no tensor.
    pub fn write_split(&self, prefix: &Path, tensors_per_shard: usize) -> Vec<PathBuf> {
        let groups: Vec<_> = [&[][..]]
            .into_iter()
            .chain(self.tensors.chunks(tensors_per_shard))
            .collect();
        let write_shard = |(index, tensors): (usize, &&[TensorData<'static>])| {
            let mut metadata = if index == 0 {
                self.metadata.clone()
            } else {
                Metadata::default()
            };
            metadata.set("split.no", index as u16);
            metadata.set("split.count", groups.len() as u16);
            metadata.set("split.tensors.count", self.tensors.len() as i32);
            let name = format!(
                "{}-{:05}-of-{:05}.gguf",
                prefix.display(),
                index + 1,
                groups.len()
            );
            Self {
                metadata,
                tensors: tensors.to_vec(),
            }
            .write(name.as_ref());
            name.into()
        };
        groups.iter().enumerate().map(write_shard).collect()
    }
}

fn values_of(tensor: &TensorData) -> Vec<f32> {
    let (words, _) = tensor.bytes.as_chunks();
    words.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

//! What a model is for, and how it is called. Our own packages state that, and it is worked out for
//! any other artifact.

mod stated;
mod stock;

use serde::Deserialize;
use stated::Stated;

use crate::open::Artifact;
use crate::{Constant, DType, ErrorKind, Input};

#[derive(Clone, Debug)]
pub struct Manifest {
    /// What the exporter called the model.
    pub name: Option<String>,
    pub task: Task,
}

#[derive(Clone, Debug)]
pub enum Task {
    Generate(Generation),
    Embed(Encoding),
    Rerank(Encoding),
    /// It is called on its user's tensors. The text says why it is no language model.
    Tensors(String),
}

/// It takes padded texts as tokens, a mask and types, and gives a row of `f32` for each.
#[derive(Clone, Debug, Deserialize)]
pub struct Encoding {
    /// The most tokens in a text.
    pub context: usize,
    pub vocabulary: usize,
    /// Of a row.
    pub width: usize,
    /// What goes before each text.
    pub prompt: String,
}

#[derive(Clone, Debug)]
pub struct Generation {
    /// The most positions that it computes.
    pub context: usize,
    /// Some stock models tell it only by their logits.
    pub vocabulary: Option<usize>,
    /// The weights that a decoding step of one sequence reads.
    pub bytes_per_token: u64,
    pub convention: Convention,
}

#[derive(Clone, Debug)]
pub enum Convention {
    /// A flat batch of any sequences, with the KV cache as an input.
    Paged(Paged),
    /// Tokens `[1, S]` and their positions `[S]`, with the KV cache inside the model.
    Single { index_types: [DType; 2], gives_last_logits_only: bool },
}

#[derive(Clone, Debug)]
pub struct Paged {
    pub inputs: Vec<Operand>,
    /// Which output they are.
    pub logits: usize,
    pub kv_dtype: DType,
    /// For each token.
    pub kv_elements: usize,
    /// The `f32` in a sequence's slot of state, or 0 if its layers have none.
    pub state_elements: usize,
}

impl Paged {
    /// A text needs one slot of state, and one more for the snapshot that it goes on from.
    pub const LEAST_SLOTS: u64 = 2;

    pub fn slot_bytes(&self) -> u64 {
        (self.state_elements * size_of::<f32>()) as u64
    }
}

/// An input of a paged model. `docs/export.md` describes each.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Operand {
    Tokens,
    Positions,
    Rows,
    Sequences,
    PageTable,
    Cache,
    Slots,
    State,
}

impl Manifest {
    /// Also gives each constant its role. `inputs` is empty if the artifact tells only their count.
    pub(crate) fn of(
        artifact: &Artifact,
        constants: &mut [Constant],
        input_count: usize,
        inputs: &[Input],
    ) -> Result<Self, ErrorKind> {
        let noted = |name: &str| artifact.metadata.get(&format!("aotload.{name}")).map(|it| &**it);
        match (artifact.manifest(), noted("format_version")) {
            (Some(json), None | Some("2")) => stated::parse(json, constants, input_count),
            (None, Some("2")) => {
                Stated::from_metadata(noted, constants)?.into_manifest(constants, input_count)
            }
            (_, format @ (None | Some("1"))) => {
                let task = stock::task_of(constants, input_count, inputs, format.is_some());
                Ok(Self { name: noted("model").map(String::from), task })
            }
            (_, Some(other)) => Err(ErrorKind::UnknownFormat(format!("format {other}"))),
        }
    }

    /// Set for a language model.
    pub fn generation(&self) -> Option<&Generation> {
        if let Task::Generate(generation) = &self.task { Some(generation) } else { None }
    }

    /// Set for a model that embeds or ranks texts.
    pub fn encoding(&self) -> Option<&Encoding> {
        if let Task::Embed(it) | Task::Rerank(it) = &self.task { Some(it) } else { None }
    }
}

/// Of a model that does not state it.
fn bytes_per_token(constants: &[Constant]) -> u64 {
    constants.iter().filter(|it| it.is_read_whole()).map(Constant::bytes).sum()
}

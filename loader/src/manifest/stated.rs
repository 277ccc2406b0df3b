//! The manifest of a package of format 2, as `docs/export.md` gives it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Convention, Encoding, Generation, Manifest, Operand, Paged, Task, bytes_per_token};
use crate::constant::Role;
use crate::{Constant, DType, ErrorKind};

const VERSION: u64 = 1;

#[derive(Deserialize)]
pub(super) struct Stated {
    name: Option<String>,
    task: StatedTask,
    context: i32,
    vocabulary: i32,
    bytes_per_token: Option<u64>,
    inputs: Vec<Operand>,
    outputs: Vec<String>,
    states: Vec<State>,
    weights: BTreeMap<String, Role>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum StatedTask {
    Generate,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", tag = "per")]
enum State {
    Token { input: Operand, dtype: Float, elements: i32 },
    Sequence { input: Operand, dtype: Float, elements: i32 },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Float {
    Bf16,
    Fp16,
    Fp32,
}

fn damaged(problem: impl std::fmt::Display) -> ErrorKind {
    ErrorKind::Damaged(format!("its manifest: {problem}"))
}

#[derive(Deserialize)]
struct StatedEncoder {
    name: Option<String>,
    inputs: Vec<String>,
    weights: BTreeMap<String, Role>,
    #[serde(flatten)]
    encoding: Encoding,
}

pub(super) fn parse(
    json: &[u8],
    constants: &mut [Constant],
    input_count: usize,
) -> Result<Manifest, ErrorKind> {
    let fields: Value = serde_json::from_slice(json).map_err(damaged)?;
    match fields["version"].as_u64() {
        Some(VERSION) => {}
        Some(other) => {
            return Err(ErrorKind::UnknownFormat(format!("a manifest of version {other}")));
        }
        None => return Err(damaged("it has no version")),
    }
    // A later exporter may name a task, an input or a state that is new.
    let new =
        |what: String| ErrorKind::UnknownFormat(format!("a manifest with something new ({what})"));
    let unknown = |error: serde_json::Error| new(error.to_string());
    let task = match fields["task"].as_str() {
        Some("embed") => Task::Embed,
        Some("rerank") => Task::Rerank,
        _ => {
            return Stated::deserialize(fields)
                .map_err(unknown)?
                .into_manifest(constants, input_count);
        }
    };
    let StatedEncoder { name, inputs, weights, encoding } =
        StatedEncoder::deserialize(fields).map_err(unknown)?;
    if inputs != ["tokens", "mask", "types"] {
        return Err(new(format!("the inputs {}", inputs.join(", "))));
    } else if input_count != inputs.len() || encoding.width == 0 {
        return Err(damaged("it does not describe this model"));
    }
    give_roles(&weights, constants);
    Ok(Manifest { name, task: task(encoding) })
}

fn give_roles(weights: &BTreeMap<String, Role>, constants: &mut [Constant]) {
    for constant in constants {
        constant.role = weights.get(constant.name()).copied().unwrap_or(Role::Other);
        // Any state is an input.
        constant.is_read_only = true;
    }
}

impl Stated {
    /// For a package that was stored before there were manifests.
    pub fn from_metadata<'a>(
        noted: impl Fn(&str) -> Option<&'a str>,
        constants: &[Constant],
    ) -> Result<Self, ErrorKind> {
        let number = |name| noted(name).and_then(|it| it.parse::<u64>().ok());
        let fields = json!({
            "name": noted("model"),
            "task": "generate",
            "context": number("context_length"),
            "vocabulary": number("vocabulary_size"),
            "bytes_per_token": number("bytes_per_token"),
            "inputs": ["tokens", "positions", "rows", "sequences", "page_table", "cache"],
            "outputs": ["logits"],
            "states": [{"input": "cache", "per": "token", "dtype": noted("kv_dtype"), "elements": number("kv_elements")}],
            "weights": {},
        });
        let stated = serde_json::from_value(fields)
            .map_err(|error| ErrorKind::Damaged(format!("its metadata: {error}")))?;
        // Experts have one dimension more than a matrix of their kind.
        let role = |it: &Constant| match (it.role, it.dtype(), it.record.on_gpu, it.shape().len()) {
            (Role::Dense, DType::U8, _, 4) | (Role::Dense, _, false, 5) => Role::Expert,
            (Role::Dense, dtype, true, 3) if dtype != DType::U8 => Role::Expert,
            (role, ..) => role,
        };
        let weights = constants.iter().map(|it| (it.name().into(), role(it))).collect();
        Ok(Self { weights, ..stated })
    }

    pub fn into_manifest(
        self,
        constants: &mut [Constant],
        input_count: usize,
    ) -> Result<Manifest, ErrorKind> {
        let Self { name, task: StatedTask::Generate, inputs, weights, .. } = self;
        if inputs.len() != input_count {
            return Err(damaged(format!("it names {} of {input_count} inputs", inputs.len())));
        }
        let [State::Token { input: Operand::Cache, dtype, elements }, ref others @ ..] =
            self.states[..]
        else {
            return Err(damaged("it must have one KV cache"));
        };
        let state_elements = match (others, inputs.contains(&Operand::State)) {
            ([], false) => 0,
            (
                &[
                    State::Sequence {
                        input: Operand::State,
                        dtype: Float::Fp32,
                        elements: len @ 1..,
                    },
                ],
                true,
            ) => len as usize,
            _ => return Err(damaged("its states are not those of its inputs")),
        };
        let logits = self.outputs.iter().position(|it| it == "logits");
        let count = |name: &str, value: i32| match value {
            1.. => Ok(value as usize),
            _ => Err(damaged(format!("{name} is {value}"))),
        };
        give_roles(&weights, constants);
        let paged = Paged {
            inputs,
            logits: logits.ok_or_else(|| damaged("no output is the logits"))?,
            kv_dtype: match dtype {
                Float::Bf16 => DType::Bf16,
                Float::Fp16 => DType::F16,
                Float::Fp32 => DType::F32,
            },
            kv_elements: count("elements", elements)?,
            state_elements,
        };
        let generation = Generation {
            context: count("context", self.context)?,
            vocabulary: Some(count("vocabulary", self.vocabulary)?),
            bytes_per_token: self.bytes_per_token.unwrap_or_else(|| bytes_per_token(constants)),
            convention: Convention::Paged(paged),
        };
        Ok(Manifest { name, task: Task::Generate(generation) })
    }
}

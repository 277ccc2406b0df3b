//! Reads an inference request, whose tensors are in its JSON or follow it as bytes.

use std::ops::Range;

use aotload::{DType, Tensor};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::elements;
use crate::signature::{Port, Signature, datatypes};

/// For all of a request's JSON but its `data`. It is parsed into values that are many times as large.
const MOST_DESCRIPTION_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(expecting = "an inference request")]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    parameters: Option<Parameters>,
    #[serde(borrow, deserialize_with = "few")]
    inputs: Vec<GivenInput<'a>>,
    #[serde(borrow)]
    outputs: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an input")]
struct GivenInput<'a> {
    #[serde(borrow)]
    name: &'a RawValue,
    #[serde(borrow)]
    shape: &'a RawValue,
    #[serde(borrow)]
    datatype: &'a RawValue,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an output")]
struct GivenOutput {
    name: String,
    parameters: Option<Parameters>,
}

/// Of a request, an input or an output.
#[derive(Default, Deserialize)]
#[serde(expecting = "an object of parameters")]
struct Parameters {
    binary_data_size: Option<usize>,
    #[serde(alias = "binary_data_output")]
    binary_data: Option<bool>,
    classification: Option<u64>,
    shared_memory_region: Option<IgnoredAny>,
    sequence_id: Option<IgnoredAny>,
}

impl Parameters {
    /// Triton's other extensions change the answer, so they are not ignored.
    fn checked(given: Option<Self>) -> Result<Self, String> {
        let this = given.unwrap_or_default();
        let asked = [
            ("classification", this.classification.is_some_and(|it| it > 0)),
            ("shared_memory_region", this.shared_memory_region.is_some()),
            ("sequence_id", this.sequence_id.is_some()),
        ];
        match asked.iter().find(|it| it.1) {
            Some((name, _)) => Err(format!("the parameter {name} is not supported")),
            None => Ok(this),
        }
    }
}

/// A list of inputs, which is refused before it can take much memory.
fn few<'a, D: serde::Deserializer<'a>>(deserializer: D) -> Result<Vec<GivenInput<'a>>, D::Error> {
    const MOST: usize = 4096;
    struct Few;
    impl<'a> serde::de::Visitor<'a> for Few {
        type Value = Vec<GivenInput<'a>>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(formatter, "a list of up to {MOST} inputs")
        }

        fn visit_seq<A: serde::de::SeqAccess<'a>>(
            self,
            mut list: A,
        ) -> Result<Self::Value, A::Error> {
            let inputs = std::iter::from_fn(|| list.next_element().transpose()).take(MOST + 1);
            match inputs.collect::<Result<Vec<_>, _>>()? {
                inputs if inputs.len() > MOST => {
                    Err(serde::de::Error::invalid_length(MOST + 1, &self))
                }
                inputs => Ok(inputs),
            }
        }
    }
    deserializer.deserialize_seq(Few)
}

/// Parses the small fields, within [`MOST_DESCRIPTION_BYTES`] for all of them.
struct Fields {
    left: usize,
}

impl Fields {
    fn parse<'a, T: Deserialize<'a>>(
        &mut self,
        name: &str,
        text: &'a RawValue,
    ) -> Result<T, String> {
        let too_long =
            || format!("the names, shapes and id have over {MOST_DESCRIPTION_BYTES} bytes");
        self.left = self.left.checked_sub(text.get().len()).ok_or_else(too_long)?;
        serde_json::from_str(text.get()).map_err(|error| {
            // The position would be one within this field.
            let problem = error.to_string();
            format!("{name}: {}", problem.rsplit_once(" at line ").map_or(&*problem, |it| it.0))
        })
    }
}

pub struct Request {
    pub id: Option<String>,
    /// Each by its name, and whether it is wanted as bytes. None means all.
    pub outputs: Vec<(String, bool)>,
    pub are_outputs_binary: bool,
    inputs: Vec<Input>,
    body: Vec<u8>,
}

struct Input {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    /// Of its elements as a tensor.
    bytes: usize,
    /// Where the body has them.
    place: Range<usize>,
    is_binary: bool,
}

impl Request {
    /// `json_len` is set if bytes follow the JSON.
    pub fn parse(body: Vec<u8>, json_len: Option<usize>) -> Result<Self, String> {
        let json = body.get(..json_len.unwrap_or(body.len()));
        let json = json.ok_or("Inference-Header-Content-Length is more than the body's length")?;
        let envelope: Envelope = serde_json::from_slice(without_mark(json))
            .map_err(|error| format!("the body is not an inference request: {error}"))?;
        let (mut fields, mut end) = (Fields { left: MOST_DESCRIPTION_BYTES }, json.len());
        let inputs =
            envelope.inputs.into_iter().map(|it| Input::new(it, &mut fields, &body, &mut end));
        let inputs = inputs.collect::<Result<_, _>>()?;
        if end < body.len() {
            return Err(format!("the body has {} bytes after its last input", body.len() - end));
        }
        let are_outputs_binary =
            Parameters::checked(envelope.parameters)?.binary_data.unwrap_or(false);
        let wanted = |GivenOutput { name, parameters }| {
            Ok((name, Parameters::checked(parameters)?.binary_data.unwrap_or(are_outputs_binary)))
        };
        let outputs: Vec<_> =
            envelope.outputs.map_or(Ok(Vec::new()), |it| fields.parse("outputs", it))?;
        let outputs = outputs.into_iter().map(wanted).collect::<Result<_, String>>()?;
        let id = envelope.id.map(|it| fields.parse("id", it)).transpose()?;
        Ok(Self { id, outputs, are_outputs_binary, inputs, body })
    }

    /// The most memory that [`Request::tensors`] takes.
    pub fn tensor_bytes(&self) -> usize {
        self.inputs.iter().map(|it| it.bytes * if it.is_binary { 1 } else { 2 }).sum()
    }

    /// In the model's order. They are made afresh for each try, since a model may write to them.
    pub fn tensors(&self, signature: &Signature) -> Result<Vec<Tensor>, String> {
        let side = signature.input_side(self.inputs.iter().map(|it| &*it.name));
        let mut placed = Vec::from_iter(side.names().map(|_| None));
        for input in &self.inputs {
            if placed[side.position(&input.name)?].replace(input).is_some() {
                return Err(format!("input {} is given twice", input.name));
            }
        }
        let tensor = |(at, input): (usize, Option<&Input>)| {
            let input = input.ok_or_else(|| format!("input {} is missing", side.name(at)))?;
            let tensor = input.tensor(&self.body, side.port(at));
            tensor.map_err(|problem| format!("input {}: {problem}", input.name))
        };
        self.check_batch(signature.max_batch_size)?;
        placed.into_iter().enumerate().map(tensor).collect()
    }

    fn check_batch(&self, most: usize) -> Result<(), String> {
        let size = |input: &Input| input.shape.first().copied().unwrap_or(0);
        let first = self.inputs.first().map_or(1, size);
        if most > 0
            && (!(1..=most).contains(&first) || self.inputs.iter().any(|it| size(it) != first))
        {
            return Err(format!(
                "the inputs must have the same first size, from 1 to the max_batch_size of {most}"
            ));
        }
        Ok(())
    }
}

/// Some editors start a file with a byte order mark.
pub fn without_mark(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

impl Input {
    /// `end` is where the bytes of the inputs before it end.
    fn new(
        given: GivenInput,
        fields: &mut Fields,
        body: &[u8],
        end: &mut usize,
    ) -> Result<Self, String> {
        let name: String = fields.parse("an input's name", given.name)?;
        let within = |problem: String| format!("input {name}: {problem}");
        let shape: Vec<usize> = fields.parse("shape", given.shape).map_err(within)?;
        let datatype: String = fields.parse("datatype", given.datatype).map_err(within)?;
        let dtype = datatypes::type_called(&datatype).map_err(within)?;
        // Even an empty tensor's other sizes are multiplied, for its strides.
        let reach = shape.iter().try_fold(dtype.size(), |all, &size| all.checked_mul(size.max(1)));
        if reach.is_none_or(|it| it > isize::MAX as usize) {
            return Err(within("its shape is too large".into()));
        }
        let count: usize = shape.iter().product();
        let bytes = count * dtype.size();
        let place = match (given.data, Parameters::checked(given.parameters)?.binary_data_size) {
            (Some(data), None) if count > data.get().len() / 2 => {
                Err(format!("data has fewer than {count} values"))
            }
            (Some(data), None) => {
                let start = data.get().as_ptr().addr() - body.as_ptr().addr();
                Ok(start..start + data.get().len())
            }
            (None, Some(size)) if size != bytes => Err(format!(
                "binary_data_size is {size}, and {datatype} {shape:?} has {bytes} bytes"
            )),
            (None, Some(_)) if bytes > body.len() - *end => {
                Err(format!("it has {bytes} bytes, and the body only {} more", body.len() - *end))
            }
            (None, Some(_)) => Ok(std::mem::replace(end, *end + bytes)..*end),
            _ => Err("it must have either data or a binary_data_size".into()),
        };
        let place = place.map_err(within)?;
        Ok(Self { name, dtype, shape, bytes, place, is_binary: given.data.is_none() })
    }

    fn tensor(&self, body: &[u8], port: Option<&Port>) -> Result<Tensor, String> {
        let shape = port.map_or(Ok(self.shape.clone()), |port| {
            port.for_model(&self.shape).filter(|_| port.dtype == self.dtype).ok_or_else(|| {
                format!(
                    "the configuration takes {} {:?}, not {} {:?}",
                    port.dtype, port.shape, self.dtype, self.shape
                )
            })
        })?;
        let (given, parsed) = (&body[self.place.clone()], Vec::new());
        let parsed = match self.is_binary {
            true if self.dtype == DType::Bool && given.iter().any(|&it| it > 1) => {
                return Err("each byte of BOOL must be 0 or 1".into());
            }
            true => parsed,
            false => elements::parse(&String::from_utf8_lossy(given), self.dtype, &self.shape)?,
        };
        let bytes = if self.is_binary { given } else { &parsed };
        Tensor::from_bytes(self.dtype, &shape, bytes).map_err(|error| error.to_string())
    }
}

//! A client of the Open Inference Protocol, with binary tensors.

use std::io::Read;
use std::net::TcpStream;

use aotload::{DType, Tensor};
use serde_json::{Value, json};

use super::harness::Server;
use crate::against_torch::assert_close;
use crate::answers::{Answers, Call};
use crate::fixtures;

pub const QUANTIZED: &str = "artifacts/2.11-quantized.so";
pub const CONVOLUTIONS: &str = "artifacts/2.11-convolutions.so";
pub const ONLY_CUBLAS: &str = "cuda/2.11-only-cublas.so";
pub const VIEW: &str = "cuda/2.11-view.so";

const TYPES: [(&str, DType); 7] = [
    ("FP32", DType::F32),
    ("FP64", DType::F64),
    ("FP16", DType::F16),
    ("BF16", DType::Bf16),
    ("INT16", DType::I16),
    ("INT32", DType::I32),
    ("INT64", DType::I64),
];

/// The first call that torch has recorded for a fixture.
pub fn recorded(fixture: &str) -> Call {
    Answers::of(&fixtures::path(fixture)).calls().remove(0)
}

#[track_caller]
pub fn assert_answers(found: &[Tensor], call: &Call) {
    assert_eq!(found.len(), call.outputs.len());
    found
        .iter()
        .zip(&call.outputs)
        .for_each(|(ours, torchs)| assert_close(ours, torchs, "an output"));
}

impl Server {
    pub fn send_tensors(&self, model: &str, inputs: &[Tensor]) -> TcpStream {
        let bytes = Vec::from_iter(inputs.iter().map(|it| it.to_bytes().unwrap()));
        let inputs = Value::from_iter(inputs.iter().zip(&bytes).enumerate().map(|(at, (it, bytes))| {
            let datatype = TYPES.iter().find(|known| known.1 == it.dtype()).unwrap().0;
            let parameters = json!({"binary_data_size": bytes.len()});
            json!({"name": format!("INPUT__{at}"), "shape": it.shape(), "datatype": datatype, "parameters": parameters})
        }));
        let json =
            json!({"inputs": inputs, "parameters": {"binary_data_output": true}}).to_string();
        let (json_len, bytes) = (json.len(), bytes.concat());
        let len = json_len + bytes.len();
        let start = format!(
            "POST /v2/models/{model}/infer HTTP/1.0\r\nContent-Length: {len}\r\nInference-Header-Content-Length: {json_len}\r\n\r\n{json}"
        );
        self.send_bytes([start.as_bytes(), &bytes].concat())
    }

    /// The error is a status and a message.
    pub fn infer(&self, model: &str, inputs: &[Tensor]) -> Result<Vec<Tensor>, (u16, String)> {
        let mut bytes = Vec::new();
        self.send_tensors(model, inputs).read_to_end(&mut bytes).unwrap();
        let body = &bytes[bytes.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4..];
        let mut values = serde_json::Deserializer::from_slice(body).into_iter::<Value>();
        let (answer, mut rest) = (values.next().unwrap().unwrap(), &body[values.byte_offset()..]);
        if let Some(message) = answer["error"].as_str() {
            return Err((str::from_utf8(&bytes[9..12]).unwrap().parse().unwrap(), message.into()));
        }
        let tensor = |output: &Value| {
            let dtype = TYPES.iter().find(|known| known.0 == output["datatype"]).unwrap().1;
            let shape: Vec<usize> = serde_json::from_value(output["shape"].clone()).unwrap();
            let len = output["parameters"]["binary_data_size"].as_u64().unwrap() as usize;
            Tensor::from_bytes(dtype, &shape, rest.split_off(..len).unwrap()).unwrap()
        };
        Ok(answer["outputs"].as_array().unwrap().iter().map(tensor).collect())
    }

    /// Calls `model`, which must answer as torch did for `fixture`.
    #[track_caller]
    pub fn assert_replays(&self, model: &str, fixture: &str) {
        let call = recorded(fixture);
        assert_answers(&self.infer(model, &call.inputs).unwrap(), &call);
    }
}

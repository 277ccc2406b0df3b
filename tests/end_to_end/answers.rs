//! torch's recorded answers for an artifact. `fixtures/scripts/answers.py` gives the format.

use std::fs;
use std::path::Path;

use aotload::{DType, Tensor};
use safetensors::SafeTensors;

pub struct Answers(Vec<u8>);

pub struct Call {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

impl Answers {
    pub fn of(artifact: &Path) -> Self {
        Self::from_file(&artifact.with_extension("answers.safetensors"))
    }

    pub fn from_file(path: &Path) -> Self {
        Self(fs::read(path).unwrap())
    }

    pub fn tensor(&self, name: &str) -> Option<Tensor> {
        let view = SafeTensors::deserialize(&self.0).unwrap().tensor(name).ok()?;
        let dtype = DType::from_safetensors(&view.dtype().to_string()).unwrap();
        Some(Tensor::from_bytes(dtype, view.shape(), view.data()).unwrap())
    }

    pub fn tokens(&self, name: &str) -> Vec<i32> {
        self.tensor(name).unwrap().to_vec().unwrap()
    }

    pub fn calls(&self) -> Vec<Call> {
        let side = |call: usize, side: &str| -> Vec<Tensor> {
            (0..).map_while(|index| self.tensor(&format!("call{call}.{side}{index}"))).collect()
        };
        let calls = (0..).map(|call| Call { inputs: side(call, "in"), outputs: side(call, "out") });
        let calls: Vec<Call> = calls.take_while(|call| !call.outputs.is_empty()).collect();
        assert!(!calls.is_empty());
        calls
    }
}

//! Hands tensors to PyTorch's own loader in another process, and has its outputs compared with ours.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use aotload::{DType, Model, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::arguments::loading::Loading;
use crate::process::spin_count;

const TORCH_SIDE: &str = include_str!("../../peer/torch_runner.py");
/// Starts the line of an answer, since libraries print to stdout too.
pub const PREFIX: &str = "aotload-bench ";

/// A tensor in a file of its elements alone, which torch can read with no other package.
#[derive(Clone, Deserialize, Serialize)]
pub struct Staged {
    file: PathBuf,
    dtype: String,
    shape: Vec<usize>,
    /// For an input. torch's loader takes any tensor to lie so.
    strides: Vec<usize>,
    on_gpu: bool,
}

impl Staged {
    fn new(tensor: &Tensor, file: PathBuf, (strides, on_gpu): (Vec<usize>, bool)) -> Result<Self> {
        fs::write(&file, tensor.to_bytes()?)
            .with_context(|| format!("cannot write {}", file.display()))?;
        Ok(Self {
            file,
            dtype: tensor.dtype().to_string(),
            shape: tensor.shape().into(),
            strides,
            on_gpu,
        })
    }

    pub fn inputs(model: &Model, inputs: &[Tensor], folder: &Path) -> Result<Vec<Self>> {
        let all = inputs.iter().zip(model.layouts_of(inputs)?).enumerate();
        all.map(|(at, (tensor, layout))| {
            Self::new(tensor, folder.join(format!("input{at}")), layout)
        })
        .collect()
    }
}

/// `torch_runner.py`, with `job` and what it needs to load the artifact.
pub fn torch_side(
    python: &Path,
    artifact: &Path,
    loading: &Loading,
    mut job: Value,
) -> Result<Command> {
    ensure!(loading.weights.is_empty(), "torch's side cannot take --weights");
    job["artifact"] =
        artifact.canonicalize()?.to_str().context("torch needs a path in UTF-8")?.into();
    (job["threads"], job["model"]) = (json!(loading.threads), json!(loading.model));
    job["op_libraries"] = serde_json::to_value(&loading.op_library)?;
    let mut command = Command::new(python);
    spin_count::withhold_from(&mut command);
    command.args(["-c", TORCH_SIDE, &job.to_string()]);
    Ok(command)
}

#[derive(Deserialize, Serialize)]
pub struct Comparison {
    pub version: String,
    #[serde(default)]
    pub tolerance: f64,
    pub outputs: Vec<Difference>,
}

/// Of one output. `None` is beyond any tolerance: another type or shape, a NaN, or another integer.
#[derive(Deserialize, Serialize)]
pub struct Difference {
    pub largest: Option<f64>,
    /// To the largest of torch's values.
    pub relative: Option<f64>,
    pub remark: Option<String>,
}

impl Comparison {
    pub fn passes(&self, output: &Difference) -> bool {
        output.relative.is_some_and(|it| it <= self.tolerance)
    }

    pub fn failures(&self) -> usize {
        self.outputs.iter().filter(|it| !self.passes(it)).count()
    }
}

/// What rounding in the narrowest type that the model has can explain.
pub fn usual_tolerance<'a>(model: &Model, tensors: impl Iterator<Item = &'a Tensor>) -> f64 {
    let of_type = |dtype| match dtype {
        DType::Bf16 | DType::F8E4M3 | DType::F8E5M2 => 5e-2,
        DType::F16 => 1e-2,
        _ => 1e-4,
    };
    let of_weights = model
        .constants()
        .iter()
        .map(|it| if it.dtype() == DType::I8 { 5e-2 } else { of_type(it.dtype()) });
    of_weights.chain(tensors.map(|it| of_type(it.dtype()))).fold(1e-4, f64::max)
}

/// `inputs` lie in `folder` as they were before our call.
pub fn compare(
    python: &Path,
    (model, loading): (&Model, &Loading),
    (folder, inputs): (&Path, Vec<Staged>),
    outputs: &[Tensor],
    seed: u64,
) -> Result<Comparison> {
    let staged = |(at, it): (usize, &Tensor)| {
        (!it.is_none())
            .then(|| Staged::new(it, folder.join(format!("output{at}")), Default::default()))
            .transpose()
    };
    let outputs: Vec<_> = outputs.iter().enumerate().map(staged).collect::<Result<_>>()?;
    let job = json!({"device": model.report().device.to_string(), "inputs": inputs, "outputs": outputs, "seed": seed});
    let done = torch_side(python, model.path(), loading, job)?.stdin(Stdio::null()).output();
    let done = done.with_context(|| format!("cannot start {}", python.display()))?;
    let (printed, remarks) =
        (String::from_utf8_lossy(&done.stdout), String::from_utf8_lossy(&done.stderr));
    let Some(answer) = printed.lines().find_map(|line| line.strip_prefix(PREFIX)) else {
        let last_line = remarks.lines().rfind(|line| !line.trim().is_empty());
        bail!("torch's side ended with {}: {}", done.status, last_line.unwrap_or("no message"));
    };
    Ok(serde_json::from_str(answer)?)
}

//! What `inspect` reports.

use std::collections::BTreeMap;
use std::fmt;

use aotload::{ByteSize, Error, Input, Inspection, Survey};
use serde::Serialize;

use super::counted;
use super::plan::Plan;

#[derive(Serialize)]
pub struct InspectReport {
    packaging: String,
    models: Vec<String>,
    model: Option<String>,
    torch_versions: String,
    device: &'static str,
    gpu_architectures: Vec<String>,
    instruction_set: &'static str,
    instruction_extensions: Vec<String>,
    weight_layout: String,
    weight_bytes: u64,
    inflated_bytes: u64,
    metadata: BTreeMap<String, String>,
    input_checks: bool,
    backend: String,
    unsupported_imports: Vec<String>,
    needs_libtorch_for: Vec<String>,
    libtorch: Option<String>,
    runs_here: bool,
    problems: Vec<String>,
    #[serde(skip)]
    helps: Vec<Option<String>>,
    #[serde(flatten)]
    surveyed: Option<Surveyed>,
}

#[derive(Serialize)]
struct Surveyed {
    inputs: Vec<InputKind>,
    outputs: Vec<String>,
    context_length: Option<usize>,
    plan: Option<Plan>,
    constants: Vec<Constant>,
    #[serde(skip)]
    shows_constants: bool,
}

#[derive(Serialize)]
struct InputKind {
    name: String,
    dtype: Option<String>,
    /// The least and the most of each size.
    shape: Option<Vec<[usize; 2]>>,
    #[serde(skip)]
    text: Option<String>,
}

#[derive(Serialize)]
struct Constant {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    bytes: u64,
}

impl InspectReport {
    pub fn of(found: Inspection) -> Self {
        let uses = |name: &str| found.instruction_extensions.iter().any(|it| it == name);
        // These three came with one generation of processors, and small code may use any of them.
        let with_avx2 = ["avx2", "fma", "bmi2"].map(|name| (name, "AVX2"));
        let sets = [&[("avx512f", "AVX-512")], &with_avx2[..], &[("avx", "AVX")]].concat();
        let mut report = Self {
            packaging: found.packaging.to_string(),
            models: found.models,
            model: found.model,
            torch_versions: found.torch_versions,
            device: if found.device == aotload::Device::Cpu { "cpu" } else { "cuda" },
            gpu_architectures: found
                .gpu_architectures
                .iter()
                .map(|it| format!("sm_{it}"))
                .collect(),
            instruction_set: sets.iter().find(|set| uses(set.0)).map_or("SSE", |set| set.1),
            instruction_extensions: found.instruction_extensions,
            weight_layout: found.weight_layout.to_string(),
            weight_bytes: found.weight_bytes,
            inflated_bytes: found.inflated_bytes,
            metadata: found.metadata,
            input_checks: found.has_input_checks,
            backend: found.backend.to_string(),
            unsupported_imports: found.unsupported_imports,
            needs_libtorch_for: found.needs_libtorch_for,
            libtorch: found.libtorch.map(|folder| folder.display().to_string()),
            runs_here: true,
            problems: Vec::new(),
            helps: Vec::new(),
            surveyed: None,
        };
        found.problems.iter().for_each(|problem| report.note(problem));
        report
    }

    pub fn note(&mut self, problem: &Error) {
        self.runs_here = false;
        if !self.problems.contains(&problem.to_string()) {
            self.problems.push(problem.to_string());
            self.helps.push(problem.help());
        }
    }

    pub fn add(
        &mut self,
        survey: Result<Survey, Error>,
        shows_constants: bool,
        storage_rate: impl FnOnce() -> Option<f64>,
    ) {
        let Ok(survey) = survey.inspect_err(|problem| self.note(problem)) else { return };
        let input = |(at, name): (usize, String)| {
            let kind = survey.inputs.get(at);
            let bounds =
                |it: &Input| it.shape().iter().map(|it| [*it.start(), *it.end()]).collect();
            let (dtype, text) = (kind.map(|it| it.dtype().to_string()), kind.map(Input::to_string));
            InputKind { name, dtype, shape: kind.map(bounds), text }
        };
        let constant = |it: &aotload::Constant| Constant {
            name: it.name().into(),
            dtype: it.dtype().to_string(),
            shape: it.shape().into(),
            bytes: it.bytes(),
        };
        self.surveyed = Some(Surveyed {
            inputs: survey.input_names.into_iter().enumerate().map(input).collect(),
            outputs: survey.output_names,
            context_length: survey.manifest.generation().map(|it| it.context),
            plan: survey
                .plan
                .inspect_err(|problem| self.note(problem))
                .ok()
                .map(|it| Plan::new(it, storage_rate)),
            shows_constants,
            constants: survey.constants.iter().map(constant).collect(),
        });
    }
}

/// One line for each text, with the label on the first. A file's own texts cannot steer the terminal.
fn rows<Text: fmt::Display>(
    out: &mut fmt::Formatter,
    mut label: &str,
    texts: impl IntoIterator<Item = Text>,
) -> fmt::Result {
    texts.into_iter().try_for_each(|text| {
        let text = text.to_string().replace(char::is_control, "\u{fffd}");
        writeln!(out, "{:14}{text}", std::mem::take(&mut label))
    })
}

impl fmt::Display for InspectReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        rows(out, "artifact", [format!("{}, from torch {}", self.packaging, self.torch_versions)])?;
        let shown = |name: &String| match self.models.len() > 1 && self.model.as_ref() == Some(name)
        {
            true => format!("{name} (described here)"),
            false => name.clone(),
        };
        rows(out, "models", self.models.iter().map(shown))?;
        let device = [self.device.to_owned()].into_iter().chain(self.gpu_architectures.clone());
        rows(out, "device", [Vec::from_iter(device).join(", ")])?;
        let extensions = self.instruction_extensions.join(" ");
        rows(out, "instructions", [format!("{} ({extensions})", self.instruction_set)])?;
        rows(out, "weights", [format!("{}, {}", ByteSize(self.weight_bytes), self.weight_layout)])?;
        let inflated = (self.inflated_bytes > 0).then_some(ByteSize(self.inflated_bytes));
        rows(
            out,
            "compressed",
            inflated.map(|it| format!("each load inflates {it} into the temporary folder")),
        )?;
        rows(out, "metadata", self.metadata.iter().map(|(key, value)| format!("{key} = {value}")))?;
        rows(out, "input checks", [if self.input_checks { "yes" } else { "none" }])?;
        rows(out, "backend", [&self.backend])?;
        rows(out, "  for", &self.needs_libtorch_for)?;
        rows(out, "libtorch", &self.libtorch)?;
        rows(out, "runs here", [if self.runs_here { "yes" } else { "no" }])?;
        for (problem, help) in self.problems.iter().zip(&self.helps) {
            rows(out, "problem", [problem])?;
            rows(out, "  help", help)?;
        }
        let is_large = aotload::available_host_memory().is_some_and(|it| it < self.weight_bytes);
        let hint = "the weights exceed what is available; --constants says what a call would read";
        match &self.surveyed {
            Some(surveyed) => surveyed.fmt(out),
            None => rows(out, "memory", (is_large && self.device == "cpu").then_some(hint)),
        }
    }
}

impl fmt::Display for Surveyed {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let input = |(at, it): (usize, &InputKind)| {
            format!("{at}: {}", it.text.as_deref().unwrap_or("unknown"))
        };
        rows(out, "inputs", self.inputs.iter().enumerate().map(input))?;
        rows(out, "outputs", [self.outputs.len()])?;
        rows(out, "context", self.context_length.map(|len| counted(len, "token")))?;
        let call = if self.context_length.is_some() { "token" } else { "call" };
        if let Some(plan) = &self.plan {
            rows(out, "plan", plan.places())?;
            rows(out, "memory", [plan.budget()])?;
            rows(out, "storage", plan.cost(call))?;
        }
        let width = self.constants.iter().map(|it| it.name.len()).max().unwrap_or(0).min(200);
        let constant = |Constant { name, dtype, shape, bytes }: &Constant| {
            format!("{name:width$}  {:>10}  {dtype} {shape:?}", ByteSize(*bytes).to_string())
        };
        rows(out, "constants", self.constants.iter().filter(|_| self.shows_constants).map(constant))
    }
}

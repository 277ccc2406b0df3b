//! `aotload bench`

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::{check_output, print};
use crate::arguments::checks::CheckArguments;
use crate::arguments::loading::{Loading, Mode, size};
use crate::bench::render::{Format, render};
use crate::bench::{
    self, Cache, Case, Loader, Results, Row, Sample, SampleJob, Settings, Workload, baseline,
    budget_plot, plot,
};
use crate::tensors::file::InputFile;
use crate::terminal::logging::log;
use crate::terminal::logging::printable;
use crate::terminal::progress::SampleBar;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload bench model.pt2 --cache warm,cold --against-torch python3"
)]
pub struct Arguments {
    /// The .so or .pt2 files
    #[arg(required = true, value_name = "ARTIFACT")]
    artifacts: Vec<PathBuf>,

    /// The load modes to compare
    #[arg(
        long,
        value_enum,
        value_name = "MODE,...",
        value_delimiter = ',',
        default_value = "auto"
    )]
    load_mode: Vec<Mode>,

    /// The states of the page cache to compare
    #[arg(
        long,
        value_enum,
        value_name = "STATE,...",
        value_delimiter = ',',
        default_value = "warm"
    )]
    cache: Vec<Cache>,

    /// The budgets of host memory to compare [default: what is available]
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = size)]
    memory: Vec<u64>,

    /// Fresh processes for each case
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,

    /// The length of the prompt
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    prompt_tokens: u32,

    /// How many tokens to generate; 0 only loads
    #[arg(long, value_name = "N", default_value_t = 32)]
    max_new_tokens: usize,

    /// The numbers of sequences to run side by side, for a package of format 2
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1024))]
    sequences: Vec<u16>,

    /// Decode one token in each step, even where the text repeats itself
    #[arg(long)]
    no_speculation: bool,

    /// Time calls with these tensors, named as for `run`, and not the generation of text
    #[arg(long, value_name = "IN.safetensors", conflicts_with_all = ["prompt_tokens", "max_new_tokens", "sequences"])]
    inputs: Option<PathBuf>,

    #[command(flatten)]
    checks: CheckArguments,

    /// Also measure PyTorch's own loader, with this Python
    #[arg(long, value_name = "PYTHON")]
    against_torch: Option<PathBuf>,

    /// How to print the results
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,

    /// Draw memory over time, or speed against memory if there are several budgets
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    /// Exit with 1 if a figure is worse than in this earlier --json output
    #[arg(long, value_name = "OLD.json")]
    baseline: Option<PathBuf>,

    /// How much worse a median may be
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = fraction, requires = "baseline")]
    threshold: f64,

    #[command(flatten)]
    loading: Loading,
}

fn fraction(percent: &str) -> Result<f64, &'static str> {
    let percent =
        percent.trim_end_matches('%').parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
    percent.map(|percent| percent / 100.0).ok_or("it must be a percentage, such as 10")
}

/// A case, with the samples that it has so far.
struct Series<'a> {
    case: Case,
    path: &'a Path,
    samples: Vec<Sample>,
    error: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.check_files()?;
    let mut all = arguments.cases();
    let baseline = arguments.baseline.as_deref().map(baseline::read).transpose()?;
    if let Some(baseline) = &baseline {
        baseline::check_covers(baseline, all.iter().map(|series| &series.case))?;
    }
    let staging = arguments.inputs.as_ref().map(|_| tempfile::tempdir()).transpose()?;
    arguments.measure(&mut all, staging.as_ref().map(|it| it.path()));

    let rows = all.iter().map(|it| Row::new(it.case.clone(), &it.samples, it.error.clone()));
    let loading = serde_json::to_value(&arguments.loading)?;
    let results =
        Results::new(Settings { samples: arguments.samples.into(), loading }, rows.collect());
    if all.iter().any(|series| !series.samples.is_empty()) {
        print(&render(&results, if arguments.json { Format::Json } else { arguments.format })?)?;
        if let Some(path) = &arguments.plot {
            write_plot(path, &results, &all, arguments.memory.len() > 1)?;
        }
    }

    let mut problems = Vec::from_iter(all.iter().filter_map(|Series { case, error, .. }| {
        Some(format!("{} failed: {}", case.title(), error.as_ref()?))
    }));
    if let Some(baseline) = &baseline {
        let regressions = baseline::regressions(baseline, &results, arguments.threshold)?;
        problems.extend(regressions.into_iter().map(|line| format!("regression in {line}")));
    }
    ensure!(problems.is_empty(), "{}", problems.join("\nerror: "));
    Ok(())
}

fn write_plot(path: &Path, results: &Results, all: &[Series], by_budget: bool) -> Result<()> {
    let cases = results.results.iter().zip(all);
    let last_samples = cases.filter_map(|(row, series)| Some((row, series.samples.last()?)));
    let svg = match by_budget {
        true => budget_plot::svg(&results.results),
        false => plot::svg(&Vec::from_iter(last_samples)),
    }?;
    fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

impl Arguments {
    /// What would otherwise fail only after minutes of measuring, or destroy an input.
    fn check_files(&self) -> Result<()> {
        for artifact in &self.artifacts {
            let metadata = fs::metadata(artifact)
                .with_context(|| format!("{} cannot be read", artifact.display()))?;
            ensure!(
                metadata.is_file() && metadata.len() > 0,
                "{} is empty, or is no file",
                artifact.display()
            );
        }
        self.inputs.as_deref().map(InputFile::read).transpose()?;
        let Some(plot) = &self.plot else { return Ok(()) };
        if plot.extension().is_none_or(|it| !it.eq_ignore_ascii_case("svg")) {
            bail!("the plot is SVG, so {} must end in .svg", plot.display());
        }
        check_output(
            plot,
            self.artifacts.iter().chain(&self.baseline).chain(&self.inputs).map(PathBuf::as_path),
        )
    }

    /// torch follows aotload on each file, since it needs to be told the device and the tokens.
    fn cases(&self) -> Vec<Series<'_>> {
        let budgets =
            self.memory.iter().copied().map(Some).chain(self.memory.is_empty().then_some(None));
        let ours = self.load_mode.iter().flat_map(|&mode| {
            self.sequences.iter().map(move |&it| (Loader::Aotload, Some(mode), it.into()))
        });
        let ours = ours.flat_map(|case| budgets.clone().map(move |memory| (case, memory)));
        let torch = self.against_torch.is_some().then_some(((Loader::Torch, None, 1), None));
        let loaders = ours.chain(torch);
        let mut all: Vec<Series> = Vec::new();
        for path in &self.artifacts {
            for &cache in &self.cache {
                for ((loader, mode, sequences), memory) in loaders.clone() {
                    let case = Case {
                        artifact: path.to_string_lossy().into(),
                        loader,
                        mode,
                        cache,
                        sequences,
                        memory,
                    };
                    if all.iter().all(|series| series.case != case) {
                        all.push(Series { case, path, samples: Vec::new(), error: None });
                    }
                }
            }
        }
        all
    }

    /// The cases take turns, so that a change in the machine's load falls on all of them.
    fn measure(&self, all: &mut [Series], staging: Option<&Path>) {
        let turns = all.len() * usize::from(self.samples);
        let bar = SampleBar::new(turns);
        let mut notes = BTreeSet::new();
        for index in (0..all.len()).cycle().take(turns) {
            let series = &all[index];
            bar.advance(series.case.title());
            if series.error.is_some() {
                continue;
            }
            let known =
                all.iter().filter(|it| it.path == series.path).find_map(|it| it.samples.first());
            match self.sample(series, known.map(|sample| sample.workload.clone()), staging) {
                Ok(sample) => {
                    let name = printable(&series.case.artifact);
                    notes.extend(sample.notes.iter().map(|note| format!("{name}: {note}")));
                    all[index].samples.push(sample);
                }
                Err(error) => all[index].error = Some(format!("{error:#}")),
            }
        }
        drop(bar);
        notes.into_iter().for_each(log);
    }

    fn sample(
        &self,
        Series { case, path, .. }: &Series,
        known: Option<Workload>,
        staging: Option<&Path>,
    ) -> Result<Sample> {
        let job = SampleJob {
            mode: case.mode.unwrap_or_default(),
            loading: self.loading.clone(),
            prompt_tokens: self.prompt_tokens as usize,
            new_tokens: self.max_new_tokens,
            sequences: case.sequences,
            speculates: !self.no_speculation,
            memory: case.memory,
            inputs: self.inputs.clone().zip(staging.map(PathBuf::from)),
            checks: self.checks,
        };
        let cached = case.cache.prepare(path).context("the file cannot be read")?;
        let mut sample = match self.against_torch.as_ref().filter(|_| case.loader == Loader::Torch)
        {
            Some(python) => {
                // If aotload refused the file, torch can still show what its own load does.
                let device =
                    if self.loading.device == "auto" { "cpu" } else { &self.loading.device };
                let load_only = || Workload { device: device.into(), ..Workload::default() };
                bench::of_torch(python, path, &job, known.unwrap_or_else(load_only))
            }
            None => bench::of_aotload(path, &job),
        }?;
        sample.notes.extend(case.cache.doubt(cached).map(String::from));
        Ok(sample)
    }
}

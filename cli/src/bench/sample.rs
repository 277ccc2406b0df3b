//! aotload's side of one sample: the hidden command that the benchmark starts.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use aotload::manifest::Convention;
use aotload::{DType, LoadOptions, LoadReport, MemoryMonitor};
use aotload_engine::{self as engine, Engine, EngineOptions, Request, Reuse, TokenizerNeed};
use clap::Args;

use super::protocol::{Event, Figures, SampleJob, Workload};
use crate::arguments::loading::mode_used;
use crate::process::budget::with_budget;
use crate::tensors::file::InputFile;
use crate::tensors::peer::{PREFIX, Staged};
use crate::terminal::logging::log;
use crate::terminal::writing::{Written, write_one};

#[derive(Args)]
pub struct Arguments {
    artifact: PathBuf,
    job: String,
}

pub fn run(Arguments { artifact, job }: &Arguments) -> Result<()> {
    let job: SampleJob = serde_json::from_str(job)?;
    send(&Event::Started)?;
    if let Some((file, folder)) = &job.inputs {
        return time_calls(artifact, &job, file, folder);
    }
    let options = job.loading.model.iter().fold(LoadOptions::new(), LoadOptions::model);
    let options = EngineOptions::new()
        .load_options(job.memory.into_iter().fold(options, with_budget))
        .tokenizer_need(TokenizerNeed::Unused)
        .parallel(job.sequences)
        .speculation(job.speculates);
    let model = job.loading.load(artifact, job.mode, options.model_options(artifact))?;
    let report = model.report().clone();
    let convention = model.manifest().generation().map(|it| &it.convention);
    let takes_int64 =
        matches!(convention, Some(Convention::Single { index_types: [DType::I64, _], .. }));
    if job.new_tokens == 0 || convention.is_none() {
        if job.new_tokens > 0 {
            log(
                "note: it is no language model that generate can drive, so it is only loaded; --inputs times its calls",
            );
        }
        send_and_wait(&loaded(&report, Workload::default()))?;
        return send_and_wait(&Event::Finished { figures: Figures::new() });
    }

    let mut engine = Engine::from_model(model, &options)?;
    ensure!(
        engine.parallel() == job.sequences,
        "only a package of format 2 runs several sequences at once"
    );
    // If the context is short, the prompt gets half of it.
    let context = engine.context();
    let prompt_len =
        job.prompt_tokens.min(context.saturating_sub(job.new_tokens).max(context.div_ceil(2)));
    let vocabulary = engine.vocabulary().unwrap_or(1);
    // They differ from the first token on, and so share no pages.
    let prompt =
        |first| Vec::from_iter((first..first + prompt_len).map(|it| (it % vocabulary) as u32));
    let prompts = Vec::from_iter((1..=job.sequences).map(prompt));
    let new_tokens = job.new_tokens.min(context - prompt_len + 1);
    send_and_wait(&loaded(
        &report,
        Workload { prompt: prompts[0].clone(), new_tokens, takes_int64, ..Workload::default() },
    ))?;
    let figures = generate(&mut engine, &prompts, new_tokens)?;
    send_and_wait(&Event::Finished { figures })
}

/// After the first, at least five calls and a second of them. `torch_runner.py` does the same.
fn time_calls(artifact: &Path, job: &SampleJob, file: &Path, folder: &Path) -> Result<()> {
    let options = job.memory.into_iter().fold(job.checks.options(), with_budget);
    let mut model = job.loading.load(artifact, job.mode, options)?;
    let (inputs, _) = InputFile::read(file)?.in_order_of(&model)?;
    let staged = Some(Staged::inputs(&model, &inputs, folder)?);
    send_and_wait(&loaded(model.report(), Workload { inputs: staged, ..Workload::default() }))?;
    let (mut seconds, mut total) = (Vec::new(), 0.0);
    while seconds.len() < 6 || total < seconds[0] + 1.0 {
        let started = Instant::now();
        model.run(&inputs)?;
        seconds.push(started.elapsed().as_secs_f64());
        total += seconds[seconds.len() - 1];
    }
    let first = seconds.remove(0);
    seconds.sort_by(f64::total_cmp);
    let figures = [("first_call_seconds", first), ("call_seconds", seconds[seconds.len() / 2])];
    send_and_wait(&Event::Finished { figures: figures.map(|(name, it)| (name.into(), it)).into() })
}

fn loaded(report: &LoadReport, workload: Workload) -> Event {
    let mut figures = Figures::from([("load_seconds".into(), report.duration.as_secs_f64())]);
    if let Some(gpu) = &report.gpu {
        let named = [
            ("load_peak_device_bytes", report.memory.device_bytes as f64),
            ("load_device_change_bytes", gpu.free_memory_change_bytes as f64),
            ("offloaded_bytes", gpu.offloaded_bytes as f64),
            (
                "stream_bytes_per_second",
                gpu.upload.bytes as f64 / gpu.upload.duration.as_secs_f64(),
            ),
        ];
        figures.extend(named.map(|(name, value)| (name.into(), value)));
    }
    let steps = report.steps.iter().map(|step| (step.name.into(), step.duration.as_secs_f64()));
    Event::Loaded {
        version: concat!("aotload ", env!("CARGO_PKG_VERSION")).into(),
        figures,
        steps: steps.collect(),
        mode_used: Some(mode_used(report).to_string()),
        workload: Some(Workload {
            device: report.device.to_string(),
            gpu_name: report.gpu.as_ref().map(|gpu| gpu.name.clone()),
            weight_bytes: report.weight_bytes,
            ..workload
        }),
    }
}

fn request(prompt: &[u32], new_tokens: usize, reuse: Reuse) -> Request {
    let mut request = Request::new(prompt.to_vec());
    (request.max_new_tokens, request.reuse) = (new_tokens, reuse);
    (request.sampling.temperature, request.sampling.repetition_penalty) = (Some(0.0), Some(1.0));
    request
}

/// The tokens a second from when every sequence has its first. The prompts are in the cache.
fn joint_decode_rate(
    engine: &mut Engine,
    prompts: &[Vec<u32>],
    new_tokens: usize,
) -> Result<Option<f64>> {
    let mut stream =
        engine.stream(prompts.iter().map(|it| request(it, new_tokens, Reuse::Exact)))?;
    let (mut started, mut tokens) = (None, 0);
    while let Some(events) = stream.next_step() {
        let count = events.iter().filter(|it| matches!(it, engine::Event::Piece { .. })).count();
        match started {
            Some(_) => tokens += count,
            None => started = (count >= prompts.len()).then(Instant::now),
        }
        for event in events {
            if let engine::Event::Ended { outcome: Err(error), .. } = event {
                return Err(error.into());
            }
        }
    }
    Ok(started.filter(|_| tokens > 0).map(|it| tokens as f64 / it.elapsed().as_secs_f64()))
}

fn generate(engine: &mut Engine, prompts: &[Vec<u32>], new_tokens: usize) -> Result<Figures> {
    let on_gpu = engine.model().report().gpu.is_some().then(MemoryMonitor::start);
    let (is_alone, mut is_first) = (prompts.len() == 1, true);
    let first = request(&prompts[0], if is_alone { new_tokens } else { 1 }, Reuse::Nothing);
    let Written { completion: generated, reads } = write_one(
        engine,
        first,
        || false,
        |_| {
            if std::mem::take(&mut is_first) { send(&Event::FirstToken) } else { Ok(()) }
        },
    )?;
    // The first prefill also paid for reading the weights, so its rate comes from a second.
    let again = engine.generate(prompts.iter().map(|it| request(it, 1, Reuse::Nothing)))?;
    let prefill: f64 = again.iter().map(|it| it.prefill.as_secs_f64()).sum();
    let decode_rate = match is_alone {
        true => (new_tokens > 1).then(|| (new_tokens - 1) as f64 / generated.decode.as_secs_f64()),
        false => joint_decode_rate(engine, prompts, new_tokens)?,
    };
    let (reads, steps) =
        (reads.map(|[_, decode]| decode).filter(|_| is_alone), (new_tokens - 1) as f64);
    let reads = reads.filter(|_| steps > 0.0);
    let guessed = (engine.speculates() && is_alone && steps > 0.0)
        .then(|| generated.accepted_len as f64 / steps);
    let named = [
        ("decode_guessed_share", guessed),
        ("decode_read_bytes", reads.map(|it| it.bytes as f64 / steps)),
        ("decode_wait_seconds", reads.map(|it| it.wait.as_secs_f64() / steps)),
        ("first_token_seconds", Some(generated.prefill.as_secs_f64())),
        ("prefill_tokens_per_second", Some((prompts.len() * prompts[0].len()) as f64 / prefill)),
        ("decode_tokens_per_second", decode_rate),
        ("run_peak_device_bytes", on_gpu.map(|monitor| monitor.peaks().device_bytes as f64)),
    ];
    Ok(named.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
}

fn send(event: &Event) -> Result<()> {
    Ok(writeln!(io::stdout(), "{PREFIX}{}", serde_json::to_string(event)?)?)
}

fn send_and_wait(event: &Event) -> Result<()> {
    send(event)?;
    ensure!(io::stdin().read_line(&mut String::new())? > 0, "the benchmark has ended");
    Ok(())
}

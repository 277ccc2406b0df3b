//! aotload's side of one sample: the hidden command that the benchmark starts.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use aotload::{LoadOptions, LoadReport, MemoryMonitor};
use aotload_engine::{LanguageModel, Request, Sampler};
use clap::Args;

use super::protocol::{Event, Figures, Job, PREFIX, Workload};
use crate::load_arguments::mode_used;
use crate::logging::log;

#[derive(Args)]
pub struct Arguments {
    artifact: PathBuf,
    job: String,
}

pub fn run(Arguments { artifact, job }: &Arguments) -> Result<()> {
    let job: Job = serde_json::from_str(job)?;
    send(&Event::Started)?;
    let model = job.loading.load(artifact, job.mode, LoadOptions::new().check_inputs(false))?;
    let report = model.report().clone();
    if job.new_tokens == 0 || !LanguageModel::can_drive(&model) {
        if job.new_tokens > 0 {
            log("note: it is no language model that generate can drive, so it is only loaded");
        }
        send_and_wait(&loaded(&report, Vec::new(), 0, false))?;
        return send_and_wait(&Event::Finished { figures: Figures::new() });
    }

    let mut model = LanguageModel::new(model, artifact, aotload_engine::PREFILL_CHUNK)?;
    // If the context is short, the prompt gets half of it.
    let context = model.context();
    let prompt_len =
        job.prompt_tokens.min(context.saturating_sub(job.new_tokens).max(context.div_ceil(2)));
    let vocabulary = model.vocabulary().unwrap_or(1) as u32;
    let prompt = Vec::from_iter((1..=prompt_len as u32).map(|token| token % vocabulary));
    let new_tokens = job.new_tokens.min(context - prompt_len + 1);
    send_and_wait(&loaded(&report, prompt.clone(), new_tokens, model.takes_int64()))?;
    let figures = generate(&mut model, &prompt, new_tokens)?;
    send_and_wait(&Event::Finished { figures })
}

fn loaded(report: &LoadReport, prompt: Vec<u32>, new_tokens: usize, takes_int64: bool) -> Event {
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
            prompt,
            new_tokens,
            takes_int64,
        }),
    }
}

fn generate(model: &mut LanguageModel, prompt: &[u32], new_tokens: usize) -> Result<Figures> {
    let on_gpu = model.load_report().gpu.is_some().then(MemoryMonitor::start);
    let (mut sampler, mut is_first) = (Sampler::greedy(), true);
    let generated =
        aotload_engine::generate(model, &Request::new(prompt, new_tokens), &mut sampler, |_| {
            if std::mem::take(&mut is_first) { send(&Event::FirstToken) } else { Ok(()) }
        })?;
    // The first prefill also paid for reading the weights, so its rate comes from a second.
    let again =
        aotload_engine::generate(
            model,
            &Request::new(prompt, 1),
            &mut sampler,
            |_| anyhow::Ok(()),
        )?;
    let prefill_rate = prompt.len() as f64 / again.prefill.as_secs_f64();
    let decode_rate = (new_tokens - 1) as f64 / generated.decode.as_secs_f64();
    let named = [
        ("first_token_seconds", Some(generated.prefill.as_secs_f64())),
        ("prefill_tokens_per_second", Some(prefill_rate)),
        ("decode_tokens_per_second", (new_tokens > 1).then_some(decode_rate)),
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

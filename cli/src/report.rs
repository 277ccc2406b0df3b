//! What `generate` reports: as JSON for scripts, whose fields are a contract, and as text.

use std::fmt;
use std::time::Duration;

use aotload::MemoryPeaks;
use serde::Serialize;

use crate::generation::{Generated, LanguageModel, StopReason};

#[derive(Serialize)]
pub struct GenerateReport {
    tokens: Vec<u32>,
    text: Option<String>,
    stop_reason: StopReason,
    prompt_tokens: usize,
    context_length: usize,
    seed: u64,
    backend: String,
    device: String,
    threads: usize,
    load: Load,
    run: Run,
}

#[derive(Serialize)]
struct Load {
    seconds: f64,
    weight_bytes: u64,
    misaligned_weight_bytes: u64,
    #[serde(flatten)]
    peaks: Peaks,
}

#[derive(Serialize)]
struct Run {
    first_token_seconds: f64,
    prefill_tokens_per_second: f64,
    decode_tokens_per_second: f64,
    decode_bytes_per_second: f64,
    #[serde(flatten)]
    peaks: Peaks,
}

#[derive(Serialize)]
struct Peaks {
    peak_host_bytes: u64,
    peak_host_private_bytes: u64,
    peak_device_bytes: u64,
}

impl From<MemoryPeaks> for Peaks {
    fn from(peaks: MemoryPeaks) -> Self {
        Self {
            peak_host_bytes: peaks.host_bytes,
            peak_host_private_bytes: peaks.host_private_bytes,
            peak_device_bytes: peaks.device_bytes,
        }
    }
}

impl GenerateReport {
    pub fn new(
        model: &LanguageModel,
        generated: Generated,
        text: Option<String>,
        seed: u64,
        peaks: MemoryPeaks,
    ) -> Self {
        let Generated { prompt_len, tokens, stop_reason, prefill, decode } = generated;
        let load = model.load_report();
        let decode_rate = rate(tokens.len().saturating_sub(1), decode);
        Self {
            tokens,
            text,
            stop_reason,
            prompt_tokens: prompt_len,
            context_length: model.context(),
            seed,
            backend: load.backend.to_string(),
            device: load.device.to_string(),
            threads: load.threads,
            load: Load {
                seconds: load.duration.as_secs_f64(),
                weight_bytes: load.weight_bytes,
                misaligned_weight_bytes: load.misaligned_weight_bytes,
                peaks: load.memory.into(),
            },
            run: Run {
                first_token_seconds: prefill.as_secs_f64(),
                prefill_tokens_per_second: rate(prompt_len, prefill),
                decode_tokens_per_second: decode_rate,
                decode_bytes_per_second: decode_rate * model.bytes_per_token() as f64,
                peaks: peaks.into(),
            },
        }
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

impl fmt::Display for GenerateReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { load, run, backend, device, threads, .. } = self;
        writeln!(out, "\nbackend       {backend} on {device}, {}", counted(*threads, "thread"))?;
        let weights = Size(load.weight_bytes);
        writeln!(
            out,
            "load          {:.3} s, {weights} of weights mapped from the file",
            load.seconds
        )?;
        if load.misaligned_weight_bytes > 0 {
            let misaligned = Size(load.misaligned_weight_bytes);
            writeln!(
                out,
                "misaligned    {misaligned} of them, read in place at no cost in memory"
            )?;
        }
        write!(out, "load peak     {}", load.peaks)?;
        if self.tokens.is_empty() {
            return Ok(());
        }
        let (prompt, prefill_rate) =
            (counted(self.prompt_tokens, "token"), run.prefill_tokens_per_second);
        writeln!(
            out,
            "\nfirst token   {:.3} s for a prompt of {prompt}, {prefill_rate:.1} tokens/s",
            run.first_token_seconds
        )?;
        if self.tokens.len() > 1 {
            let (rate, bandwidth) =
                (run.decode_tokens_per_second, run.decode_bytes_per_second / 1e9);
            writeln!(out, "decode        {rate:.1} tokens/s, {bandwidth:.1} GB/s of weights")?;
        }
        writeln!(out, "run peak      {}", run.peaks)?;
        write!(
            out,
            "generated     {} with seed {}",
            counted(self.tokens.len(), "token"),
            self.seed
        )?;
        match self.stop_reason {
            StopReason::Length => Ok(()),
            StopReason::Eos => write!(out, ", up to the end-of-sequence token"),
            StopReason::Context => {
                write!(out, "; stopped at the context limit of {} tokens", self.context_length)
            }
        }
    }
}

impl fmt::Display for Peaks {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (resident, private) = (Size(self.peak_host_bytes), Size(self.peak_host_private_bytes));
        write!(out, "{resident} resident (VmHWM, with file pages), {private} private (sampled)")
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

struct Size(u64);

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (unit, shift) = match self.0 {
            ..0x10_0000 => ("KiB", 10),
            0x10_0000..0x4000_0000 => ("MiB", 20),
            _ => ("GiB", 30),
        };
        write!(out, "{:.1} {unit}", self.0 as f64 / f64::from(1 << shift))
    }
}

//! What `generate` reports.

use std::fmt;
use std::time::Duration;

use aotload::{ByteSize, CudaGraphs, MemoryPeaks};
use aotload_engine::{Completion, Engine, StopReason};
use serde::Serialize;

use super::storage::Reads;
use super::{LoadSection, Peaks, counted};
use crate::terminal::writing::Written;

#[derive(Serialize)]
pub struct GenerateReport {
    tokens: Vec<u32>,
    text: Option<String>,
    stop_reason: StopReason,
    prompt_tokens: usize,
    context_length: usize,
    seed: u64,
    tokenizer: Option<String>,
    #[serde(flatten)]
    loaded: LoadSection,
    run: Run,
}

#[derive(Serialize)]
struct Run {
    first_token_seconds: f64,
    prefill_tokens_per_second: f64,
    decode_tokens_per_second: f64,
    decode_bytes_per_second: f64,
    drafted_tokens: usize,
    accepted_tokens: usize,
    prefill_storage: Option<Reads>,
    /// For each token.
    decode_storage: Option<Reads>,
    peak_working_bytes: u64,
    #[serde(flatten)]
    peaks: Peaks,
    cuda_graphs: serde_json::Value,
    #[serde(skip)]
    graphs: Option<CudaGraphs>,
}

struct Graphs<'a>(&'a CudaGraphs);

impl fmt::Display for Graphs<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (calls, graphs) =
            (counted(self.0.launches as usize, "call"), counted(self.0.captures as usize, "graph"));
        match (self.0.launches, &self.0.refusal) {
            (0, Some(reason)) => write!(out, "none: {reason}"),
            (0, None) => write!(out, "none: no call was repeated"),
            (_, Some(reason)) => {
                write!(out, "{calls} ran as {graphs}, and others did not: {reason}")
            }
            (_, None) => write!(out, "{calls} ran as {graphs}"),
        }
    }
}

impl GenerateReport {
    pub fn new(
        engine: &Engine,
        Written { completion, reads }: Written,
        peaks: MemoryPeaks,
    ) -> Self {
        let (drafted_tokens, accepted_tokens) = (completion.drafted_len, completion.accepted_len);
        let Completion { seed, prompt_len, tokens, text, stop_reason, prefill, decode, .. } =
            completion;
        let steps = tokens.len().saturating_sub(1);
        let tokenizer = engine.tokenizer_name().map(String::from);
        let decode_rate = rate(steps, decode);
        Self {
            tokens,
            text: tokenizer.is_some().then_some(text),
            stop_reason,
            prompt_tokens: prompt_len,
            context_length: engine.context(),
            seed,
            tokenizer,
            loaded: LoadSection(engine.model().report().clone()),
            run: Run {
                first_token_seconds: prefill.as_secs_f64(),
                prefill_tokens_per_second: rate(prompt_len, prefill),
                decode_tokens_per_second: decode_rate,
                decode_bytes_per_second: rate(steps - accepted_tokens, decode)
                    * engine.bytes_per_token() as f64,
                drafted_tokens,
                accepted_tokens,
                prefill_storage: reads.map(|[prefill, _]| Reads::of(prefill, 1)),
                decode_storage: reads.map(|[_, decode]| Reads::of(decode, steps)),
                peak_working_bytes: engine.model().working_memory().peak_bytes,
                peaks: peaks.into(),
                cuda_graphs: engine.model().cuda_graphs_json(),
                graphs: engine.model().cuda_graphs(),
            },
        }
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

impl fmt::Display for GenerateReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { loaded, run, .. } = self;
        write!(out, "{loaded}")?;
        if let Some(tokenizer) = &self.tokenizer {
            write!(out, "\ntokenizer     {tokenizer}")?;
        }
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
        run.prefill_storage.iter().try_for_each(|it| writeln!(out, "              {it}"))?;
        if self.tokens.len() > 1 {
            let (rate, bandwidth) =
                (run.decode_tokens_per_second, run.decode_bytes_per_second / 1e9);
            writeln!(out, "decode        {rate:.1} tokens/s, {bandwidth:.1} GB/s of weights")?;
            run.decode_storage.iter().try_for_each(|it| writeln!(out, "  each token  {it}"))?;
        }
        if let Some(percent) = (100 * run.accepted_tokens).checked_div(run.drafted_tokens) {
            let drafted = counted(run.drafted_tokens, "guessed token");
            writeln!(out, "speculation   {percent}% of {drafted} accepted")?;
        }
        if let Some(graphs) = run.graphs.as_ref().map(Graphs) {
            writeln!(out, "CUDA graphs   {graphs}")?;
        }
        writeln!(out, "run peak      {}", run.peaks)?;
        writeln!(out, "working peak  {} of tensors", ByteSize(run.peak_working_bytes))?;
        write!(
            out,
            "generated     {} with seed {}",
            counted(self.tokens.len(), "token"),
            self.seed
        )?;
        match self.stop_reason {
            StopReason::Stop => write!(out, ", up to a stop text"),
            StopReason::Eos => write!(out, ", up to the end-of-sequence token"),
            StopReason::Context => {
                write!(out, "; stopped at the context limit of {} tokens", self.context_length)
            }
            _ => Ok(()),
        }
    }
}

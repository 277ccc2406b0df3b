//! Starts the process of one sample and measures it from outside, in one way for every loader.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use aotload::MemoryUse;

use super::cache::cached_bytes;
use super::protocol::{Event, Figures, SampleJob, Workload};
use crate::tensors::peer::{PREFIX, torch_side};

#[derive(Default)]
pub struct Sample {
    pub figures: Figures,
    pub version: String,
    pub mode_used: Option<String>,
    pub workload: Workload,
    /// The process's memory, by the seconds since it was started.
    pub memory: Vec<(f64, MemoryUse)>,
    /// When each step ended.
    pub marks: Vec<(f64, String)>,
    /// The notes and warnings that it printed.
    pub notes: Vec<String>,
}

pub fn of_aotload(artifact: &Path, job: &SampleJob) -> Result<Sample> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["bench-sample", "--"]).arg(artifact).arg(serde_json::to_string(job)?);
    watch(command, artifact, Workload::default())
}

pub fn of_torch(
    python: &Path,
    artifact: &Path,
    job: &SampleJob,
    workload: Workload,
) -> Result<Sample> {
    watch(
        torch_side(python, artifact, &job.loading, serde_json::to_value(&workload)?)?,
        artifact,
        workload,
    )
}

fn watch(mut command: Command, artifact: &Path, workload: Workload) -> Result<Sample> {
    let mut stderr = tempfile::tempfile()?;
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
    let started = Instant::now();
    let program = command.get_program().to_owned();
    let mut child =
        command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
    let events = events(child.stdout.take().context("its output was not captured")?);
    let sample = Sample { workload, ..Sample::default() };
    let mut watch = Watch { child, artifact, started, paused: Duration::ZERO, sample };
    let outcome = watch.follow(&events);
    drop(watch.child.stdin.take());
    let status = watch.child.wait()?;

    let mut printed = Vec::new();
    stderr.rewind()?;
    stderr.read_to_end(&mut printed)?;
    let printed = String::from_utf8_lossy(&printed);
    if !outcome? {
        // Ours starts with the error, and Python's ends with it.
        let ours = printed.split_once("error: ").filter(|_| status.code() == Some(1));
        let ours = ours.filter(|(before, _)| before.is_empty() || before.ends_with('\n'));
        let last_line = printed.lines().rfind(|line| !line.trim().is_empty());
        match ours {
            Some((_, error)) => bail!("{}", error.trim_end()),
            None => bail!("it ended with {status}: {}", last_line.unwrap_or("no message")),
        }
    }
    let is_note = |line: &&str| line.starts_with("note: ") || line.starts_with("warning: ");
    watch.sample.notes = printed.lines().filter(is_note).map(String::from).collect();
    Ok(watch.sample)
}

/// Each event with the time of its arrival, until the process closes its output.
fn events(stdout: ChildStdout) -> Receiver<(Instant, Event)> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        for line in BufReader::new(stdout).split(b'\n').map_while(Result::ok) {
            let (arrival, json) = (Instant::now(), line.strip_prefix(PREFIX.as_bytes()));
            if let Some(Ok(event)) = json.map(serde_json::from_slice) {
                let _ = sender.send((arrival, event));
            }
        }
    });
    receiver
}

struct Watch<'a> {
    child: Child,
    artifact: &'a Path,
    started: Instant,
    /// How long the process has waited for us, which is left out of every time.
    paused: Duration,
    sample: Sample,
}

impl Watch<'_> {
    /// Tells whether the process got to its end.
    fn follow(&mut self, events: &Receiver<(Instant, Event)>) -> Result<bool> {
        loop {
            // Often at first, since a load can be over in milliseconds.
            let interval = (self.started.elapsed() / 100)
                .clamp(Duration::from_micros(500), Duration::from_millis(5));
            let (arrival, event) = match events.recv_timeout(interval) {
                Ok(received) => received,
                Err(RecvTimeoutError::Disconnected) => return Ok(false),
                Err(RecvTimeoutError::Timeout) => {
                    self.read_memory(Instant::now());
                    continue;
                }
            };
            let seconds = self.seconds_at(arrival);
            match event {
                Event::Started => self.sample.marks.push((seconds, "start-up".into())),
                Event::Loaded { version, figures, steps, mode_used, workload } => {
                    (self.sample.version, self.sample.mode_used) = (version, mode_used);
                    if let Some(workload) = workload {
                        self.sample.workload = workload;
                    }
                    self.sample.figures.extend(figures);
                    self.mark_steps(seconds, steps);
                    self.measure("load", arrival)?;
                }
                Event::FirstToken => {
                    self.sample.marks.push((seconds, "first token".into()));
                    self.set("start_to_first_token_seconds", seconds);
                }
                Event::Finished { figures } => {
                    self.sample.figures.extend(figures);
                    self.measure("run", arrival)?;
                    self.derive();
                    return Ok(true);
                }
            }
        }
    }

    fn seconds_at(&self, instant: Instant) -> f64 {
        (instant - self.started).saturating_sub(self.paused).as_secs_f64()
    }

    fn set(&mut self, name: impl Into<String>, value: f64) {
        self.sample.figures.insert(name.into(), value);
    }

    fn read_memory(&mut self, now: Instant) -> MemoryUse {
        let memory = MemoryUse::of_process(self.child.id());
        self.sample.memory.push((self.seconds_at(now), memory));
        memory
    }

    /// The steps end when the load does.
    fn mark_steps(&mut self, loaded_at: f64, steps: Vec<(String, f64)>) {
        if steps.is_empty() {
            self.sample.marks.push((loaded_at, "load".into()));
        }
        let mut end = loaded_at - steps.iter().map(|(_, seconds)| seconds).sum::<f64>();
        for (name, seconds) in steps {
            end += seconds;
            self.set(format!("{name}_seconds"), seconds);
            self.sample.marks.push((end, name));
        }
    }

    /// Reads the peaks of a process that is waiting, and lets it go on.
    fn measure(&mut self, phase: &str, arrival: Instant) -> Result<()> {
        let resident = self.read_memory(arrival).peak_host_bytes;
        let private = self.sample.memory.iter().map(|(_, memory)| memory.host_private_bytes).max();
        if phase == "load"
            || self.sample.workload.new_tokens > 0
            || self.sample.workload.inputs.is_some()
        {
            self.set(format!("{phase}_peak_host_bytes"), resident as f64);
            self.set(format!("{phase}_peak_host_private_bytes"), private.unwrap_or(0) as f64);
            self.set(format!("{phase}_page_cache_bytes"), cached_bytes(self.artifact)? as f64);
        }
        self.paused += arrival.elapsed();
        // If it has died meanwhile, its events end.
        let _ = self.child.stdin.as_ref().map(|mut stdin| stdin.write_all(b"\n"));
        Ok(())
    }

    fn derive(&mut self) {
        let figure = |name| self.sample.figures.get(name).copied();
        if let (Some(load), Some(first)) = (figure("load_seconds"), figure("first_token_seconds")) {
            let weights = self.sample.workload.weight_bytes as f64;
            self.set("first_token_bytes_per_second", weights / (load + first));
        }
    }
}

//! Ten models through a budget that holds three, with clients that leave and files that change.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{array, thread};

use simgpu::harness::Simulator;
use tempfile::TempDir;

use super::harness::*;
use super::many_models::alone;
use super::tensors::*;
use crate::command::aotload;
use crate::fixtures::*;

const CLIENTS: usize = 5;
const ROUNDS: usize = 8;
const REQUESTS_A_ROUND: usize = 250;
/// glibc's arenas and thread caches go on filling for thousands of loads, which looks like a leak.
const NO_CACHES: [(&str, &str); 1] =
    [("GLIBC_TUNABLES", "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0")];

/// A name whose file is each of two fixtures in turn.
struct Slot {
    name: String,
    path: PathBuf,
    fixtures: [&'static str; 2],
    /// What each answers, if they are language models.
    texts: Option<[String; 2]>,
    /// How many replacements have begun, and how many of them have ended.
    begun: AtomicUsize,
    ended: Mutex<usize>,
}

impl Slot {
    fn new(folder: &Path, number: usize, fixtures: [&'static str; 2]) -> Self {
        let name = format!("m{number}");
        let is_language = ![QUANTIZED, ONLY_CUBLAS, VIEW].contains(&fixtures[0]);
        let path = folder.join(format!("{name}.pt2"));
        put(&path, fixtures[0]);
        Self {
            name,
            path,
            fixtures,
            texts: is_language.then(|| fixtures.map(alone)),
            begun: 0.into(),
            ended: 0.into(),
        }
    }

    fn replace(&self) {
        let mut ended = self.ended.lock().unwrap();
        let version = self.begun.fetch_add(1, SeqCst) + 1;
        // `put` goes by way of one name for each folder.
        let aside = self.path.with_file_name(format!(".{}/new", self.name));
        put(&aside, self.fixtures[version % 2]);
        std::fs::rename(aside, &self.path).unwrap();
        *ended = version;
    }

    /// The answer must be that of a file which was in place at some time during the request.
    fn ask(&self, server: &Server, streams: bool) {
        let first = *self.ended.lock().unwrap();
        let Some(texts) = &self.texts else {
            let call = recorded(self.fixtures[first % 2]);
            return match server.infer(&self.name, &call.inputs) {
                Err((400, _)) if self.begun.load(SeqCst) > first => {}
                outcome => assert_answers(&outcome.unwrap(), &call),
            };
        };
        let text = match streams {
            true => streamed_text(&response(self.stream(server, 6)).1),
            false => server.complete(&self.name).1,
        };
        let mut versions = first..=self.begun.load(SeqCst);
        assert!(
            versions.any(|it| texts[it % 2] == text),
            "{}: {text:?} is not in {texts:?}",
            self.name
        );
    }

    fn stream(&self, server: &Server, tokens: usize) -> std::net::TcpStream {
        let mut body = short_completion(&self.name);
        (body["stream"], body["max_tokens"]) = (true.into(), tokens.into());
        server.send(TEXT, "", &body.to_string())
    }

    fn ask_and_leave(&self, server: &Server, waits: bool) {
        let mut stream = match self.texts {
            Some(_) => self.stream(server, 100),
            None => server.send_tensors(&self.name, &recorded(self.fixtures[0]).inputs),
        };
        drop(stream.read(&mut [0][..waits.into()]));
    }
}

fn ten_slots(pairs: &[[&'static str; 2]]) -> (TempDir, [Slot; 10]) {
    let folder = folder_of(&[]);
    let slots = array::from_fn(|at| Slot::new(folder.path(), at, pairs[at % pairs.len()]));
    (folder, slots)
}

/// Gives the server's private memory in KiB after each round, with nothing loaded.
fn soak(server: &Server, slots: &[Slot; 10]) -> Vec<u64> {
    let (sent, most_loaded) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let request = || {
        let number = sent.fetch_add(1, SeqCst) as u64;
        let [model, action] = [0x9E37_79B9_7F4A_7C15u64, 0xD1B5_4A32_D192_ED03]
            .map(|odd| (number * number + number).wrapping_mul(odd) >> 40);
        // Two models get more than the others, and must not keep them out.
        let slot = &slots[model as usize % 14 % 12 % 10];
        match action % 20 {
            0 => slot.replace(),
            1 => _ = most_loaded.fetch_max(server.loaded().len(), SeqCst),
            2 | 3 => slot.ask_and_leave(server, action % 2 == 0),
            4 => assert_eq!(server.complete("absent").0, 404),
            _ => {}
        }
        slot.ask(server, action % 3 == 0);
    };
    let round = |_| {
        thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| (0..REQUESTS_A_ROUND / CLIENTS).for_each(|_| request()));
            }
        });
        server.await_metric(WAITING, 0.0);
        for Slot { name, .. } in slots {
            response(server.send(&format!("POST /v2/repository/models/{name}/unload"), "", ""));
        }
        server.await_metric(r#"allotted_bytes{place="host"}"#, 0.0);
        server.kernel_count("RssAnon") >> 10
    };
    let private = Vec::from_iter((0..ROUNDS).map(round));
    let loads = |Slot { name, .. }: &Slot| {
        server.metric(&format!(r#"model_loads_total{{model="{name}",outcome="loaded"}}"#))
    };
    eprintln!(
        "{} loads; private KiB after each round: {private:?}",
        slots.iter().map(loads).sum::<f64>()
    );
    assert_eq!(most_loaded.into_inner(), 3);
    private
}

fn assert_no_leak(private: &[u64]) {
    // A leak shows in every round. One more cached stack is a single step.
    let mut growth = Vec::from_iter(private.windows(2).map(|it| it[1].saturating_sub(it[0])));
    growth.sort_unstable();
    assert!(growth[growth.len() / 2] < 100 && private[ROUNDS - 1] < private[2] + 1024);
}

fn soak_on_the_cpu(variables: &[(&str, &str)]) -> Vec<u64> {
    let (folder, slots) = ten_slots(&[
        [PAGED, BIASED],
        [QUANTIZED, CONVOLUTIONS],
        [BIASED, APPENDED],
        [EXPORTED, STATIC],
        [DYNAMIC, MISALIGNED],
    ]);
    let memory = memory_for(72 << 20, folder.path(), SMALL);
    let mut command = aotload("serve", folder.path(), &format!("{SMALL} --memory {memory}"));
    let server = Server::start(command.envs(variables.iter().copied()));
    let private = soak(&server, &slots);
    let peak = server.kernel_count("VmHWM");
    eprintln!("resident peak: {peak} of {memory} bytes");
    assert!(peak <= memory);
    server.stop();
    private
}

#[test]
fn the_cpu_keeps_its_budget_with_the_default_allocator() {
    soak_on_the_cpu(&[]);
}

#[test]
fn nothing_leaks_on_the_cpu() {
    assert_no_leak(&soak_on_the_cpu(&NO_CACHES));
}

#[test]
fn on_the_simulated_gpu() {
    let (folder, slots) = ten_slots(&[[ONLY_CUBLAS, VIEW], [VIEW, ONLY_CUBLAS]]);
    let (simulator, budget) = (Simulator::new(""), 4000 << 10);
    let mut command = simulator.command(env!("CARGO_BIN_EXE_aotload"));
    command.arg("serve").arg(folder.path()).envs(NO_CACHES);
    let server =
        Server::start(command.args(["--reserve=1MiB", &format!("--device-memory={budget}")]));
    assert_no_leak(&soak(&server, &slots));
    server.stop();
    let report = simulator.report();
    eprintln!("allocated at most: {} of {budget} bytes", report.peak_allocated_bytes);
    assert!(report.peak_allocated_bytes <= budget);
    report.assert_clean();
}

//! Starts `aotload serve`, and speaks plain HTTP to it on loopback.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use simgpu::harness::Simulator;
use tempfile::TempDir;

use crate::command::aotload;
use crate::fixtures::{self, *};

pub struct Server {
    pub process: Child,
    pub address: String,
    log: Option<JoinHandle<String>>,
}

impl Server {
    pub fn of(artifact: &Path, flags: &str) -> Self {
        Self::start(&mut aotload("serve", artifact, flags))
    }

    pub fn start(command: &mut Command) -> Self {
        // SAFETY: it only makes a system call. A shell's background job would ignore the signal.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut process = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let (mut log, mut line) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        while !line.contains("http://") {
            assert!(log.read_line(&mut line).unwrap() > 0, "{line}");
        }
        let address = line.trim().split_once("http://").expect(&line).1.to_owned();
        assert!(address.starts_with("127.0.0.1:"));
        // Read meanwhile, or a full pipe would stop the server.
        let log = Some(thread::spawn(move || io::read_to_string(log).unwrap()));
        Self { process, address, log }
    }

    /// A CUDA fixture on the simulator, with that much memory on the GPU.
    pub fn simulated(simulator: &Simulator, artifact: &str, budget: &str) -> Self {
        let folder = folder_of(&[]);
        let tokenizer = folder.path().display();
        let flags = format!("--tokenizer-path {tokenizer} --reserve 0 --device-memory {budget}");
        Self::on(simulator, &fixtures::path(artifact), &flags)
    }

    /// `flags` are split at spaces.
    pub fn on(simulator: &Simulator, models: &Path, flags: &str) -> Self {
        let mut command = simulator.command(env!("CARGO_BIN_EXE_aotload"));
        Self::start(command.arg("serve").arg(models).args(flags.split_whitespace()))
    }

    /// A size in the kernel's `/proc/PID/status`, in bytes.
    pub fn kernel_count(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
    }

    /// Lets it add only so many bytes to its writable memory.
    pub fn cap_memory(&self, bytes: u64) {
        let most = self.kernel_count("VmData") + bytes;
        let (process, limit) =
            (self.process.id() as i32, libc::rlimit { rlim_cur: most, rlim_max: most });
        // SAFETY: `limit` outlives the call, and the old limit is not asked for.
        let status =
            unsafe { libc::prlimit(process, libc::RLIMIT_DATA, &limit, std::ptr::null_mut()) };
        assert_eq!(status, 0);
    }

    /// The names of the models that are loaded, once for each copy.
    pub fn loaded(&self) -> Vec<String> {
        let metrics = self.get("/metrics").1;
        let counts = metrics.lines().filter_map(|line| {
            let (name, count) =
                line.strip_prefix("aotload_model_loaded{model=\"")?.split_once("\"} ")?;
            Some(vec![name.to_owned(); count.parse().unwrap()])
        });
        let mut names = Vec::from_iter(counts.flatten());
        names.sort();
        names
    }

    /// The status, and the text or else the error's message.
    pub fn complete(&self, model: &str) -> (u16, String) {
        let (status, answer) = self.post(TEXT, &short_completion(model));
        let text = answer["choices"][0]["text"].as_str().or(answer["error"]["message"].as_str());
        (status, text.unwrap().into())
    }

    /// Asks it to end, and waits until it has.
    pub fn stop(mut self) {
        // SAFETY: it is our own child.
        unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) };
        assert!(self.process.wait().unwrap().success());
    }

    /// Ends it, and gives what it has printed since it began to serve.
    pub fn log(mut self) -> String {
        self.process.kill().unwrap();
        self.log.take().unwrap().join().unwrap()
    }

    pub fn send_bytes(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.write_all(bytes.as_ref()).unwrap();
        stream
    }

    /// HTTP 1.0 has no chunks, and ends a response by closing.
    pub fn send(&self, route: &str, header: &str, body: &str) -> TcpStream {
        let len = body.len();
        self.send_bytes(format!("{route} HTTP/1.0\r\nContent-Length: {len}\r\n{header}\r\n{body}"))
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        response(self.send(&format!("GET {path}"), "", ""))
    }

    pub fn post(&self, route: &str, body: &Value) -> (u16, Value) {
        let (status, body) = response(self.send(route, "", &body.to_string()));
        (status, serde_json::from_str(&body).expect(&body))
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (metrics, start) = (self.get("/metrics").1, format!("aotload_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&start)).expect(&metrics).parse().unwrap()
    }

    pub fn await_metric(&self, name: &str, value: f64) {
        let started = Instant::now();
        while self.metric(name) != value {
            assert!(started.elapsed().as_secs() < 60, "{name} is not {value}");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Starts the longest and slowest answer that there can be.
    pub fn occupy(&self, streams: bool) -> TcpStream {
        let body = json!({"prompt": [1], "max_tokens": 9999, "ignore_eos": true, "stream": streams,
            "top_k": 0, "repetition_penalty": 1.1, "presence_penalty": 2});
        self.send(TEXT, "", &body.to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// Copies of fixtures under other names, with a tokenizer for the small language models.
pub fn folder_of(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    put_tokenizer(folder.path(), VOCABULARY);
    files.iter().for_each(|(name, fixture)| put(&folder.path().join(name), fixture));
    folder
}

pub fn put_tokenizer(folder: &Path, tokens: usize) {
    let vocabulary = Value::from_iter((0..tokens).map(|id| (format!("t{id}"), id)));
    let tokenizer = json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

/// Puts a copy of a fixture at `path`, by a rename.
pub fn put(path: &Path, fixture: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path.with_file_name(".new"), read(fixture)).unwrap();
    fs::rename(path.with_file_name(".new"), path).unwrap();
}

/// For `--memory`: what a server of this folder takes itself, and `bytes` for its models.
pub fn memory_for(bytes: u64, folder: &Path, flags: &str) -> u64 {
    let roomy = Server::of(folder, &format!("{flags} --memory 1GiB"));
    (1 << 30) - roomy.metric(r#"budget_bytes{place="host"}"#) as u64 + bytes
}

pub fn short_completion(model: &str) -> Value {
    json!({"model": model, "prompt": [1, 2, 3], "max_tokens": 6, "temperature": 0, "ignore_eos": true})
}

/// With these, each fixture counts for 19 to 23 MiB, and the bodies for 8 whatever the budget.
pub const SMALL: &str = "--reserve 16MiB --kv-memory 1MiB --threads 2 --max-tensor-body-size 1MiB --max-body-size 64KiB";
pub const TEXT: &str = "POST /v1/completions";
pub const CHAT: &str = "POST /v1/chat/completions";
pub const RUNNING: &str = r#"requests{state="running"}"#;
pub const WAITING: &str = r#"requests{state="waiting"}"#;

pub fn response(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.into())
}

pub fn streamed_text(events: &str) -> String {
    chunks_in(events).iter().map(|it| it["choices"][0]["text"].as_str().unwrap()).collect()
}

/// Without the comments that keep a stream alive.
pub fn chunks_in(events: &str) -> Vec<Value> {
    let events = events.strip_suffix("data: [DONE]\n\n").expect(events).split_terminator("\n\n");
    let data = events.filter(|it| !it.starts_with(':')).map(|it| &it["data: ".len()..]);
    data.map(|it| serde_json::from_str(it).unwrap()).collect()
}

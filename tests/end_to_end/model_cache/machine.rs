//! A user's machine with nothing on it but stand-ins, and a hub that runs in the test's process.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;
use tempfile::TempDir;

use crate::fixtures::{self, EXPORTED};

pub const MAIN: &str = "1111111111111111111111111111111111111111";
pub const OTHER: &str = "2222222222222222222222222222222222222222";

pub struct Hub {
    pub url: String,
    /// The first line of each.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::default();
        let log = Arc::clone(&requests);
        thread::spawn(move || listener.incoming().for_each(|it| serve(&it.unwrap(), &log)));
        Self { url, requests }
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

/// As a proxy, it answers in the hub's place.
fn serve(mut stream: &TcpStream, log: &Mutex<Vec<String>>) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    log.lock().unwrap().push(head[0].clone());
    let token = head.iter().find_map(|line| line.strip_prefix("authorization: Bearer "));
    let (path, file) = head[0].split(' ').nth(1).unwrap().rsplit_once('/').unwrap();
    let path = path.strip_prefix("http://").map_or(path, |rest| &rest[rest.find('/').unwrap()..]);
    let (status, header) = match (path.split_once("/resolve/").unwrap(), token) {
        (_, Some("stale")) => (401, "x-error-message: Invalid credentials".into()),
        (("/us/gated", _), None) => (401, "x-error-code: GatedRepo".into()),
        (("/us/gguf", _), _) => (404, "x-error-code: EntryNotFound".into()),
        (("/us/lora", _), _) if file == "config.json" => {
            (404, "x-error-code: EntryNotFound".into())
        }
        (("/us/down", _), _) => (503, "retry-after: 1".into()),
        (("/meta-llama/Llama-3.2-1B-Instruct" | "/tiny", revision), _) => {
            (307, format!("location: /us/tiny/resolve/{revision}/config.json"))
        }
        (("/us/tiny" | "/us/gated" | "/us/lora", revision), _) => match revision {
            "main" | MAIN => (307, format!("x-repo-commit: {MAIN}\r\nlocation: /content")),
            "refs%2Fpr%2F1" => (200, format!("x-repo-commit: {OTHER}")),
            _ => (404, "x-error-code: RevisionNotFound".into()),
        },
        _ => (401, "x-error-code: RepoNotFound".into()),
    };
    write!(stream, "HTTP/1.1 {status} X\r\n{header}\r\nconnection: close\r\n\r\n").unwrap();
}

pub struct Machine {
    folder: TempDir,
    pub hub: Hub,
}

impl Machine {
    pub fn new() -> Self {
        let machine = Self { folder: tempfile::tempdir().unwrap(), hub: Hub::start() };
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        fs::create_dir(machine.path("bin")).unwrap();
        for name in ["bin/python3", "bin/uv", "bin/hf", "bin/g++"] {
            symlink(root.join("tests/end_to_end/model_cache/stand-in"), machine.path(name))
                .unwrap();
        }
        machine
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// One of the stand-in's logs.
    pub fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }

    /// What the exporter was asked to do.
    pub fn jobs(&self) -> Vec<Value> {
        self.lines("jobs").iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// With the words split at spaces.
    pub fn aotload(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_aotload"));
        command.args(words.split_whitespace()).current_dir(self.path("")).stdin(Stdio::null());
        command.env_clear().env("HOME", self.path("")).env("STAND_IN", self.path(""));
        command.env("PATH", self.path("bin")).env("PACKAGE", fixtures::path(EXPORTED));
        command.envs([
            ("HF_ENDPOINT", &*self.hub.url),
            ("TORCH", "2.16.0"),
            ("TRANSFORMERS", "5.27.1"),
        ]);
        command
    }

    /// Only loads the model.
    pub fn on_gpu(&self, simulator: &simgpu::harness::Simulator, words: &str) -> Command {
        let own = self.aotload(&format!("generate {words} --prompt-ids 1 --max-new-tokens 0"));
        let setting =
            |(name, value): (&OsStr, Option<&OsStr>)| [name, value.unwrap()].join("=".as_ref());
        let package = fixtures::path("cuda/2.16-format-2.pt2");
        let mut command = simulator.command("env");
        command.args(["-u", "AOTLOAD_CACHE", "-u", "XDG_CACHE_HOME", "-u", "VIRTUAL_ENV"]);
        command.args(own.get_envs().map(setting)).arg(format!("PACKAGE={}", package.display()));
        command.arg(own.get_program()).args(own.get_args()).current_dir(self.path(""));
        command
    }

    pub fn generate(&self, words: &str) -> Command {
        self.aotload(&format!("generate {words} --prompt Once --temperature 0 --max-new-tokens 3"))
    }
}

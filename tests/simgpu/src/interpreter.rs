//! Triton's interpreter, which runs an artifact's kernels from their source, on the devices' memory.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use serde::Serialize;

use crate::settings::variable;

/// As `interpret.py` reads it.
#[derive(Serialize)]
pub struct Launch {
    pub name: String,
    pub grid: [u32; 3],
    #[serde(skip)]
    pub threads: u64,
    /// The bits of each, or of each word of a struct.
    pub arguments: Vec<u64>,
    pub memory_start: usize,
}

/// It ends when we do, since its input then closes.
pub struct Interpreter {
    launches: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Interpreter {
    pub fn start(kernels: &str, memory: &str) -> io::Result<Self> {
        let [python, script] = ["PYTHON", "INTERPRETER"].map(|it| variable(it).unwrap_or_default());
        let mut child = Command::new("bash")
            .args(["-c", &format!("exec {python} \"$@\""), "interpreter"])
            .args([&script, kernels, memory])
            // torch must find NVIDIA's own cuBLAS when it is imported.
            .env_remove("LD_LIBRARY_PATH")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (launches, answers) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        Ok(Self { launches, answers: BufReader::new(answers) })
    }

    /// Gives the message of the device assert that failed, if one did.
    pub fn run(&mut self, launch: &Launch) -> io::Result<Option<String>> {
        self.launches.write_all((serde_json::to_string(launch)? + "\n").as_bytes())?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        match answer.trim_end() {
            "done" => Ok(None),
            other => match other.strip_prefix("assert ") {
                Some(message) => Ok(Some(message.into())),
                None => Err(io::Error::other(format!("it answered {other:?}"))),
            },
        }
    }
}

//! The processes that run kernels from their source, on the devices' memory: Triton's interpreter
//! for an artifact's, and a build for the host for aotload's own.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use serde::Serialize;

use crate::memory::Memory;
use crate::settings::variable;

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

impl Launch {
    /// As `interpret.py` reads it.
    pub fn for_triton(&self) -> String {
        serde_json::to_string(self).unwrap()
    }

    /// As `fibers/run.cpp` reads it.
    pub fn for_fibers(&self, memory: &Memory) -> String {
        let Self { name, grid: [x, y, _], threads, arguments, memory_start } = self;
        let words = String::from_iter(arguments.iter().map(|word| format!(" {word}")));
        let around = arguments.iter().filter_map(|&word| memory.allocation_around(word as usize));
        let around = Vec::from_iter(around.map(|it| format!(" {} {}", it.start, it.len())));
        let (count, allocations) = (arguments.len(), around.concat());
        format!(
            "{name} {x} {y} {threads} {memory_start} {count}{words} {}{allocations}",
            around.len()
        )
    }
}

/// It ends when we do, since its input then closes.
pub struct Interpreter {
    launches: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Interpreter {
    pub fn of_triton(kernels: &str, memory: &str) -> io::Result<Self> {
        let [python, script] = ["PYTHON", "INTERPRETER"].map(|it| variable(it).unwrap_or_default());
        Self::start(&python, &[&script, kernels, memory])
    }

    pub fn of_fibers(memory: &str) -> io::Result<Self> {
        Self::start("", &[&variable("FIBERS").unwrap_or_default(), memory])
    }

    fn start(command: &str, arguments: &[&str]) -> io::Result<Self> {
        let mut child = Command::new("bash")
            .args(["-c", &format!("exec {command} \"$@\""), "interpreter"])
            .args(arguments)
            // torch must find NVIDIA's own cuBLAS when it is imported.
            .env_remove("LD_LIBRARY_PATH")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (launches, answers) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        Ok(Self { launches, answers: BufReader::new(answers) })
    }

    /// Gives the message of the device assert that failed, if one did.
    pub fn run(&mut self, launch: String) -> io::Result<Option<String>> {
        self.launches.write_all((launch + "\n").as_bytes())?;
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

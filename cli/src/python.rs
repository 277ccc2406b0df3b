//! Finds a Python that can export, or sets one up.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::failure::with_help;
use crate::logging::log;

/// What the exporter imports beside torch.
const MODULES: [&str; 4] = ["huggingface_hub", "numpy", "safetensors", "setuptools"];
const OLDEST_TORCH: (u32, u32) = (2, 8);
/// The one that is set up, which is the newest that the exporter has been tested with.
const TORCH: &str = "torch==2.16.*";

/// Prints Python's tag, torch's version and the missing modules, and imports none of them.
const PROBE: &str = "\
import sys, importlib.metadata as m, importlib.util as u
print(sys.implementation.cache_tag, m.version('torch'), *(n for n in sys.argv[1:] if not u.find_spec(n)))";

pub struct Python {
    pub program: PathBuf,
    /// A folder with the modules that its own environment lacks.
    pub supplement: Option<PathBuf>,
}

struct Probed {
    tag: String,
    torch: String,
    missing: Vec<String>,
}

fn probe(program: &Path) -> Option<Probed> {
    let mut command = Command::new(program);
    let output = command.args(["-c", PROBE]).args(MODULES).stdin(Stdio::null()).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    let mut words = text.split_whitespace().map(String::from);
    Some(Probed { tag: words.next()?, torch: words.next()?, missing: words.collect() })
}

impl Probed {
    fn is_new_enough(&self) -> bool {
        let mut numbers = self.torch.split('.').map(|it| it.parse().unwrap_or(0));
        numbers.next().zip(numbers.next()) >= Some(OLDEST_TORCH)
    }
}

impl Python {
    /// The user's own environment is never changed.
    pub fn find(given: Option<&Path>) -> Result<Self> {
        let active = env::var_os("VIRTUAL_ENV").map(|it| Path::new(&it).join("bin/python"));
        let program = given.map(PathBuf::from).or(active).unwrap_or("python3".into());
        let (major, minor) = OLDEST_TORCH;
        let problem = match probe(&program) {
            Some(found) if found.is_new_enough() => return Self::supplemented(program, &found),
            Some(found) => format!(
                "{} has torch {}, and an export needs {major}.{minor} or later",
                program.display(),
                found.torch
            ),
            None => format!("{} has no PyTorch", program.display()),
        };
        if given.is_some() {
            return Err(with_help(problem, "give another --python, or none to have one set up"));
        }
        let environment = cache()?.join("export-environment");
        let (program, ready) = (environment.join("bin/python"), environment.join("ready"));
        if ready.exists() && probe(&program).is_some() {
            log(format_args!("note: {problem}, so the one in {} is used", environment.display()));
        } else {
            log(format_args!(
                "note: {problem}, so uv will now install one in {}. That is about 6 GB, once; Ctrl-C cancels",
                environment.display()
            ));
            run(uv()?
                .args(["venv", "--clear", "--no-project", "--python", ">=3.10"])
                .arg(&environment))?;
            run(install(&program)?.arg(TORCH).args(MODULES))?;
            std::fs::write(ready, "")?;
        }
        Ok(Self { program, supplement: None })
    }

    fn supplemented(program: PathBuf, found: &Probed) -> Result<Self> {
        if found.missing.is_empty() {
            return Ok(Self { program, supplement: None });
        }
        let folder = cache()?.join(format!("export-{}-{}", found.tag, found.missing.join("-")));
        if !folder.join("ready").exists() {
            let (name, missing) = (program.display(), found.missing.join(", "));
            log(format_args!(
                "note: {name} lacks {missing}, which uv will now install in {}",
                folder.display()
            ));
            run(install(&program)?.arg("--target").arg(&folder).args(&found.missing))?;
            std::fs::write(folder.join("ready"), "")?;
        }
        Ok(Self { program, supplement: Some(folder) })
    }
}

fn cache() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let general = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = variable("AOTLOAD_CACHE").or(general.map(|it| it.join("aotload")));
    Ok(std::path::absolute(cache.context("there is no home folder; set AOTLOAD_CACHE")?)?)
}

/// The user's, or else one that pip installs for us.
fn uv() -> Result<Command> {
    let works = |program: &OsStr| Command::new(program).arg("--version").output().is_ok();
    let folder = cache()?.join("uv");
    let own = folder.join("bin/uv");
    let program = if works("uv".as_ref()) { "uv".as_ref() } else { own.as_os_str() };
    if !works(program) {
        let installed =
            run(Command::new("python3").args(["-m", "venv"]).arg(&folder)).and_then(|()| {
                run(Command::new(folder.join("bin/pip")).args(["install", "--quiet", "uv"]))
            });
        installed.map_err(|error| {
            with_help(
                format!("uv is not installed, and {error:#}"),
                "install uv, or PyTorch itself",
            )
        })?;
    }
    let mut command = Command::new(program);
    // Behind a proxy, only the system has the certificates. uv has renamed the setting.
    command.env("UV_SYSTEM_CERTS", "1").env("UV_NATIVE_TLS", "1");
    Ok(command)
}

fn install(python: &Path) -> Result<Command> {
    let mut command = uv()?;
    command.args(["pip", "install", "--python"]).arg(python);
    Ok(command)
}

fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
    let status = status.with_context(|| format!("{name} cannot be started"))?;
    ensure!(status.success(), "{name} failed, with {status}");
    Ok(())
}

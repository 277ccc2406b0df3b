//! Finds a Python that can export, or sets one up. The user's own environment is never changed.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use aotload::Device;
use serde::Deserialize;

use crate::export::cache_folder;
use crate::terminal::failure::with_help;
use crate::terminal::logging::log;

/// What the exporter imports beside torch.
const MODULES: [&str; 5] =
    ["huggingface_hub", "numpy", "safetensors", "setuptools", "transformers"];
const OLDEST_TORCH: (u32, u32) = (2, 8);
const OLDEST_TRANSFORMERS: (u32, u32) = (5, 27);
/// Those that are set up, which are the newest that the exporter has been tested with.
const TORCH: &str = "torch==2.16.*";
const TRANSFORMERS: &str = "transformers==5.27.*";
/// PyPI's torch brings gigabytes of CUDA libraries.
const CPU_BUILDS: &str = "https://download.pytorch.org/whl/cpu";

/// Prints a `Probed`, and imports none of the modules.
const PROBE: &str = "\
import json, sys, importlib.metadata as m, importlib.util as u
sys.path[:] = filter(None, sys.path)
def version(name):
    try: return m.version(name)
    except m.PackageNotFoundError: return ''
versions = {name: version(name) for name in sys.argv[1:] if u.find_spec(name)}
print(json.dumps({'tag': sys.implementation.cache_tag, 'versions': versions}))";

pub struct Python {
    pub program: PathBuf,
    /// A folder with the modules that its own environment lacks, or has in another version.
    pub supplement: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Probed {
    tag: String,
    /// Of the modules that are there.
    versions: BTreeMap<String, String>,
}

/// `None` if it does not start, or has no PyTorch.
fn probe(program: &Path) -> Option<Probed> {
    let mut command = Command::new(program);
    let output = command.args(["-c", PROBE, "torch"]).args(MODULES).stdin(Stdio::null()).output();
    let text = String::from_utf8(output.ok()?.stdout).ok()?;
    let probed: Probed = serde_json::from_str(text.lines().last()?).ok()?;
    probed.version("torch").map(|_| probed)
}

impl Probed {
    fn version(&self, module: &str) -> Option<(u32, u32)> {
        let mut numbers = self.versions.get(module)?.split('.').map(|it| it.parse().unwrap_or(0));
        numbers.next().zip(numbers.next())
    }

    fn has_transformers(&self, oldest: (u32, u32)) -> bool {
        self.version("transformers").is_some_and(|it| it >= oldest && it.0 == oldest.0)
    }

    fn suits(&self, device: Device) -> bool {
        device == Device::Cpu || !self.versions["torch"].ends_with("+cpu")
    }

    /// As pip takes them.
    fn missing(&self) -> Vec<&'static str> {
        let requirement = |name| match name {
            "transformers" => (!self.has_transformers(OLDEST_TRANSFORMERS)).then_some(TRANSFORMERS),
            _ => (!self.versions.contains_key(name)).then_some(name),
        };
        MODULES.into_iter().filter_map(requirement).collect()
    }
}

/// A look at what is installed. Nothing is installed until it is finished.
pub struct Search(Found, Device);

enum Found {
    Users(PathBuf, Probed),
    /// With what is wrong with the active one.
    Nothing(String),
}

impl Search {
    pub fn start(given: Option<&Path>, device: Device) -> Result<Self> {
        let active = env::var_os("VIRTUAL_ENV").map(|it| Path::new(&it).join("bin/python"));
        let program = given.map(PathBuf::from).or(active).unwrap_or("python3".into());
        let (major, minor) = OLDEST_TORCH;
        let problem = match probe(&program) {
            Some(found) if found.version("torch") >= Some(OLDEST_TORCH) => {
                return Ok(Self(Found::Users(program, found), device));
            }
            Some(found) => format!(
                "{} has torch {}, and an export needs {major}.{minor} or later",
                program.display(),
                found.versions["torch"]
            ),
            None => format!("{} has no PyTorch", program.display()),
        };
        if given.is_some() {
            return Err(with_help(problem, "give another --python, or none to have one set up"));
        }
        Ok(Self(Found::Nothing(problem), device))
    }

    pub fn would_install_torch(&self) -> bool {
        let is_set_up = || own_environment().is_ok_and(|it| probe_own(&it, self.1).is_some());
        matches!(self.0, Found::Nothing(_)) && !is_set_up()
    }

    pub fn finish(self) -> Result<Python> {
        match self.0 {
            Found::Users(program, found) => supplemented(program, &found),
            Found::Nothing(problem) => set_up(&problem, self.1),
        }
    }
}

fn own_environment() -> Result<PathBuf> {
    Ok(cache_folder::path()?.join("export-environment"))
}

/// `None` if it must be set up anew.
fn probe_own(environment: &Path, device: Device) -> Option<Probed> {
    let found =
        environment.join("ready").exists().then(|| probe(&environment.join("bin/python")))?;
    found.filter(|it| it.suits(device))
}

/// Two installations into one folder would spoil each other.
fn lock_installations() -> Result<File> {
    let folder = cache_folder::path()?;
    let file = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("install.lock")));
    let locked = file.and_then(|file| {
        cache_folder::lock(&file, "another aotload is installing what an export needs")?;
        Ok(file)
    });
    locked.with_context(|| format!("{} cannot be written", folder.display()))
}

fn set_up(problem: &str, device: Device) -> Result<Python> {
    let environment = own_environment()?;
    let (program, ready) = (environment.join("bin/python"), environment.join("ready"));
    let found = || probe_own(&environment, device);
    if found().is_some_and(|it| it.missing().is_empty()) {
        log(format_args!("note: {problem}, so the one in {} is used", environment.display()));
        return Ok(Python { program, supplement: None });
    }
    check_compiler()?;
    let _lock = lock_installations()?;
    match found().map(|it| it.missing()) {
        // Another process has just set it up.
        Some(missing) if missing.is_empty() => {}
        // An earlier aotload needed less.
        Some(missing) => {
            let (names, place) = (missing.join(", "), environment.display());
            log(format_args!("note: uv will now add {names} to {place}"));
            run(install(&program)?.args(missing))?;
        }
        None => {
            let size = if device == Device::Cpu { 1 } else { 6 };
            log(format_args!(
                "note: {problem}, so uv will now install one in {}. That is about {size} GB, once; Ctrl-C cancels",
                environment.display()
            ));
            run(uv()?
                .args(["venv", "--clear", "--no-project", "--python", ">=3.10"])
                .arg(&environment))?;
            if device == Device::Cpu
                && run(install(&program)?.args(["--index-url", CPU_BUILDS, TORCH])).is_err()
            {
                log(
                    "note: PyTorch's CPU build cannot be had, so PyPI's is installed, which is about 6 GB",
                );
            }
            run(install(&program)?.args([TORCH, TRANSFORMERS]).args(MODULES))?;
            fs::write(ready, "")?;
        }
    }
    Ok(Python { program, supplement: None })
}

/// The exporter would say so too, but only after the installation.
fn check_compiler() -> Result<()> {
    let compiler = env::var_os("CXX").unwrap_or("g++".into());
    if works(&compiler) {
        return Ok(());
    }
    let problem = format!("an export compiles with {}, which is not installed", compiler.display());
    Err(with_help(problem, "install g++, or name another C++ compiler in CXX"))
}

fn supplemented(program: PathBuf, found: &Probed) -> Result<Python> {
    let missing = found.missing();
    if missing.is_empty() {
        return Ok(Python { program, supplement: None });
    }
    let mut wanted = Vec::from_iter(missing.iter().map(|it| it.to_string()));
    // The folder comes first in the path, and the user's compiled modules need their own numpy.
    if missing.contains(&TRANSFORMERS) && found.version("numpy").is_some() {
        wanted.push(format!("numpy=={}", found.versions["numpy"].split('+').next().unwrap_or("")));
    }
    let names = wanted.join("-").replace("==", "-").replace(".*", "");
    let folder = cache_folder::path()?.join(format!("export-{}-{names}", found.tag));
    let ready = folder.join("ready");
    let add = || {
        let _lock = lock_installations()?;
        if !ready.exists() {
            let (name, missing) = (program.display(), missing.join(", "));
            log(format_args!(
                "note: {name} lacks {missing}, which uv will now install in {}",
                folder.display()
            ));
            run(install(&program)?.arg("--target").arg(&folder).args(&wanted))?;
            fs::write(&ready, "")?;
        }
        anyhow::Ok(())
    };
    match if ready.exists() { Ok(()) } else { add() } {
        Ok(()) => Ok(Python { program, supplement: Some(folder) }),
        Err(error) if missing == [TRANSFORMERS] && found.has_transformers((5, 0)) => {
            let version = &found.versions["transformers"];
            log(format_args!(
                "note: {error:#}, so transformers {version} is tried, which is untested"
            ));
            Ok(Python { program, supplement: None })
        }
        Err(error) => Err(error),
    }
}

fn works(program: &OsStr) -> bool {
    Command::new(program).arg("--version").output().is_ok()
}

/// The user's, or else one that pip installs for us.
fn uv() -> Result<Command> {
    let folder = cache_folder::path()?.join("uv");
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

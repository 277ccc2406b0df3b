//! Puts tests on the simulator. Depending on this crate builds the library that they load.

use std::ffi::{CStr, OsStr, c_void};
use std::path::Path;
use std::process::Command;
use std::{env, fs, mem, thread};

use tempfile::NamedTempFile;

use crate::Report;

/// A simulator for one command.
pub struct Simulator {
    options: Vec<String>,
    report: NamedTempFile,
}

impl Simulator {
    /// `options` are those of `tests/simgpu/run`, split at spaces.
    pub fn new(options: &str) -> Self {
        let options = options.split_whitespace().map(String::from).collect();
        Self { options, report: NamedTempFile::new().unwrap() }
    }

    /// A command that runs `program` on it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("run"));
        command.env("SIMGPU_LIBRARY", env::current_exe().unwrap().with_file_name("libsimgpu.so"));
        command.args(&self.options).arg("--report").arg(self.report.path()).arg("--").arg(program);
        command
    }

    /// What it saw, once the command has ended.
    pub fn report(&self) -> Report {
        read_report(self.report.path())
    }
}

/// Runs the calling test again in a process of its own, on a simulator, and there runs `body`.
/// A test can call this only once.
#[track_caller]
pub fn inside(options: &str, body: impl FnOnce()) {
    if env::var_os("SIMGPU_REPORT").is_some() {
        return body();
    }
    let (simulator, test) = (Simulator::new(options), thread::current().name().unwrap().to_owned());
    let mut command = simulator.command(env::current_exe().unwrap());
    let output = command.args([&test, "--exact", "--include-ignored", "--nocapture"]).output();
    let output = output.unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(stdout.contains("ok. 1 passed"), "{}\n{stdout}{stderr}", output.status);
    eprint!("{stderr}");
}

/// Within [`inside`]: what the simulator has seen so far.
pub fn report() -> Report {
    // SAFETY: that is the function's type.
    unsafe { mem::transmute::<*mut c_void, extern "C" fn()>(loaded(c"simgpu_write_report"))() };
    read_report(env::var_os("SIMGPU_REPORT").unwrap().as_ref())
}

/// Within [`inside`]: makes one call fail, counted from 1 for the next. 0 makes none fail.
pub fn fail_call(number: u64) {
    // SAFETY: that is the function's type.
    unsafe {
        mem::transmute::<*mut c_void, extern "C" fn(u64)>(loaded(c"simgpu_fail_call"))(number)
    };
}

impl Report {
    /// Nothing was misused, and nothing is left.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert!(self.violations.is_empty() && self.live.is_empty(), "{self:#?}");
        assert!(self.used_bytes.iter().all(|&bytes| bytes == 0), "{self:#?}");
    }

    /// How often a function was called.
    pub fn count(&self, name: &str) -> u64 {
        self.calls.get(name).copied().unwrap_or(0)
    }
}

/// A function of the simulator that the process has loaded, not of the copy linked into the test.
fn loaded(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings, and the library stays open.
    let function = unsafe {
        libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr())
    };
    assert!(!function.is_null(), "this test is not on the simulator");
    function
}

fn read_report(path: &Path) -> Report {
    serde_json::from_slice(&fs::read(path).unwrap()).expect("the simulator wrote no report")
}

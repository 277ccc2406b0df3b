//! The options of `tests/simgpu/run`, which come through the environment.

use std::env;

pub struct Settings {
    pub memory: usize,
    pub devices: usize,
    pub architecture: u32,
    /// Major and minor, as is `cublas`.
    pub driver: (i32, i32),
    pub cublas: (i32, i32),
    /// Whether the driver can compile PTX.
    pub has_compiler: bool,
    pub kernels: Kernels,
    pub bus: Bus,
    pub failure: Option<Failure>,
    pub assert_at: Option<u64>,
    pub fault: Option<u32>,
    pub lazy_bytes: usize,
    pub most_registered: usize,
    /// A kernel, a text in its PTX, and what takes that text's place.
    planted: Option<[String; 3]>,
}

#[derive(PartialEq)]
pub enum Kernels {
    Refused,
    Skipped,
    Interpreted(String),
}

pub enum Bus {
    Unlimited,
    BytesPerSecond(usize),
    /// Copies from pinned memory are dropped, so that a benchmark sees only the reading.
    Free,
}

/// The call that fails, counted from 1 among all calls or among those of one name.
pub struct Failure {
    pub name: Option<String>,
    pub number: u64,
}

pub fn variable(name: &str) -> Option<String> {
    env::var(format!("SIMGPU_{name}")).ok()
}

/// A wrong option ends the process, since no test can mean anything after that.
fn parsed<T>(name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let text = variable(name)?;
    Some(parse(&text).unwrap_or_else(|| {
        eprintln!("simgpu: {text:?} is no value for {}", name.to_lowercase());
        // SAFETY: ending the process is always sound.
        unsafe { libc::_exit(2) }
    }))
}

fn size(text: &str) -> Option<usize> {
    let config = parse_size::Config::new();
    let config = if text.ends_with(['b', 'B']) { config } else { config.with_binary() };
    config.parse_size(text).ok().map(|bytes| bytes as usize)
}

fn version(text: &str) -> Option<(i32, i32)> {
    // The library can still be opened by its path.
    let (major, minor) = text.split_once('.').or((text == "none").then_some(("12", "8")))?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

fn failure(text: &str) -> Option<Failure> {
    if let Ok(number) = text.parse() {
        return Some(Failure { name: None, number });
    }
    let (name, number) = text.split_once(':').unwrap_or((text, "1"));
    Some(Failure { name: Some(name.into()), number: number.parse().ok()? })
}

impl Settings {
    pub fn read() -> Self {
        let bus = |text: &str| match text {
            "free" => Some(Bus::Free),
            _ => size(text).filter(|&rate| rate > 0).map(Bus::BytesPerSecond),
        };
        Self {
            memory: parsed("MEMORY", size).unwrap_or(24 << 30),
            devices: parsed("DEVICES", |text| text.parse().ok()).unwrap_or(2),
            architecture: parsed("ARCHITECTURE", |text| text.parse().ok()).unwrap_or(90),
            driver: parsed("DRIVER", version).unwrap_or((13, 0)),
            cublas: parsed("CUBLAS", version).unwrap_or((13, 0)),
            has_compiler: parsed("COMPILER", |text| (text == "none").then_some(false))
                .unwrap_or(true),
            kernels: match variable("KERNELS") {
                None => Kernels::Refused,
                Some(choice) if choice == "skip" => Kernels::Skipped,
                Some(path) => Kernels::Interpreted(path),
            },
            bus: parsed("BUS", bus).unwrap_or(Bus::Unlimited),
            failure: parsed("FAIL", failure),
            assert_at: parsed("ASSERT_AT", |text| text.parse().ok()),
            fault: parsed("FAULT", |text| text.parse().ok()),
            lazy_bytes: parsed("LAZY", size).unwrap_or(0),
            most_registered: parsed("REGISTER", size).unwrap_or(usize::MAX),
            planted: parsed("MISCOMPILE", |text| {
                Vec::from_iter(text.split('/').map(|it| it.replace('~', " "))).try_into().ok()
            }),
        }
    }

    /// The PTX with the fault of `--miscompile`, if it has that kernel.
    pub fn miscompiled(&self, ptx: String) -> String {
        let Some([kernel, right, wrong]) = &self.planted else { return ptx };
        let edited = |entry: &str| match entry.starts_with(&format!("{kernel}(")) {
            true if entry.contains(right) => entry.replace(right, wrong),
            true => panic!("{kernel} has no {right}"),
            false => entry.into(),
        };
        Vec::from_iter(ptx.split(".entry ").map(edited)).join(".entry ")
    }
}

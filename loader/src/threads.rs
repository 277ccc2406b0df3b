//! How many threads an artifact runs on.

use std::thread;

use aotload_abi::System;

use crate::open::Artifact;
use crate::{ErrorKind, LoadOptions};

/// libgomp ends the process if it cannot start a thread, so an absurd request is refused.
const MOST_THREADS: usize = 1024;

/// An export has parallel kernels only if its machine had this many cores or more.
const LEAST_EXPORTER_CORES: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct Threads {
    pub team: usize,
    /// How many of them each of the artifact's own kernels gets.
    pub kernels: usize,
}

impl Threads {
    pub const ONE: Self = Self { team: 1, kernels: 1 };

    pub fn choose(
        options: &LoadOptions,
        artifact: &Artifact,
        system: &System,
    ) -> Result<Self, ErrorKind> {
        let team = match options.threads {
            // Physical cores, as torch counts: two threads of one core share its arithmetic.
            0 => {
                num_cpus::get_physical().min(cpus()).min(system.default_threads()).min(MOST_THREADS)
            }
            requested @ ..=MOST_THREADS => requested,
            requested => {
                let problem = format!("can run on at most {MOST_THREADS} threads, not {requested}");
                return Err(ErrorKind::InvalidInput(problem));
            }
        };
        Ok(Self { team, kernels: kernel_limit(artifact, options).unwrap_or(team).clamp(1, team) })
    }
}

/// How many this process may use at once.
pub(crate) fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn kernel_limit(artifact: &Artifact, options: &LoadOptions) -> Option<usize> {
    let has_flex_attention = artifact.elf.has_import("_ZN2at14get_thread_numEv");
    if let Some(source) = artifact.kernel_source().map(String::from_utf8_lossy) {
        return room_for_threads(&source).into_iter().chain(flex_attentions_threads(&source)).min();
    } else if has_flex_attention {
        return Some(options.exporter_cores.unwrap_or(1));
    }
    // With `cpp.dynamic_threads`, it asks how many slots it needs.
    let may_have_fixed_slots = artifact.versions.last.is_none_or(|last| last >= 12)
        && artifact.elf.has_import("GOMP_parallel")
        && !artifact.elf.has_import("omp_get_max_threads");
    may_have_fixed_slots.then(|| options.exporter_cores.unwrap_or(LEAST_EXPORTER_CORES))
}

/// From 2.12, torch lets a parallel sum run on any number of threads, yet gives it an array with one
/// slot for each core of the exporting machine. More threads overwrite the stack. Only the
/// kernels' source shows the size.
fn room_for_threads(source: &str) -> Option<usize> {
    if !source.contains("#pragma omp parallel\n") {
        return None;
    }
    let before_use = &source[..source.find("_arr[tid]")?];
    let (_, name) = before_use.rsplit_once(char::is_whitespace)?;
    let declaration = format!(" {name}_arr[");
    let mut mentions = before_use.rsplit(&declaration);
    mentions.find_map(|rest| rest.split_once("];")?.0.parse().ok())
}

/// `flex_attention` also runs on any number of threads, with working space for the exporter's.
fn flex_attentions_threads(source: &str) -> impl Iterator<Item = usize> {
    source
        .split("int64_t num_thread = ")
        .skip(1)
        .filter_map(|rest| rest.split_once(';')?.0.parse().ok())
}

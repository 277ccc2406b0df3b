//! How many threads an artifact runs on.

use std::thread;

use aotload_abi::System;

use crate::ErrorKind;
use crate::open::Artifact;

/// libgomp ends the process if it cannot start a thread, so an absurd request is refused.
const MOST_THREADS: usize = 1024;

/// The size of the team, where a request for 0 leaves the choice to us.
pub(crate) fn team_size(
    requested: usize,
    artifact: &Artifact,
    system: &System,
) -> Result<usize, ErrorKind> {
    let source = artifact.kernel_source().and_then(|source| str::from_utf8(source).ok());
    let most = source.and_then(room_for_threads).unwrap_or(MOST_THREADS).clamp(1, MOST_THREADS);
    if requested > most {
        return Err(ErrorKind::InvalidInput(format!(
            "can run on at most {most} threads, not {requested}"
        )));
    }
    if requested > 0 {
        return Ok(requested);
    }
    // Physical cores, as torch counts: two threads of one core share its arithmetic.
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    Ok(num_cpus::get_physical().min(allowed).min(system.default_threads()).min(most))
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

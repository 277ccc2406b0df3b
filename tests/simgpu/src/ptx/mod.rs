//! Executes the PTX of aotload's own kernels, as the driver was given it.
//!
//! A warp runs until its next barrier before another starts, in an order that keeps changing, and
//! shared memory starts as NaN. So a missing barrier gives wrong results.

mod arithmetic;
mod global;
mod program;
mod warp;

use global::Global;
pub use program::Program;
use warp::{Spaces, Stop, Warp};

use crate::interpreter::Launch;
use crate::memory::Memory;
use crate::report::Report;

/// A register's value in each thread of a warp. Bits beyond its type's are arbitrary.
type Lanes = [u64; 32];

pub enum Fault {
    Assert,
    /// What a card need not notice.
    Misuse(String),
}

pub fn run(
    program: &Program,
    launch: &Launch,
    memory: &Memory,
    report: &mut Report,
) -> Result<(), Fault> {
    let ([width, height, _], threads) = (launch.grid.map(u64::from), launch.threads);
    let mut spaces = Spaces {
        parameters: launch.arguments.iter().flat_map(|word| word.to_le_bytes()).collect(),
        shared: vec![0; program.shared_bytes],
        global: Global::open(memory, &launch.arguments),
    };
    let mut warps = Vec::from_iter((0..threads / 32).map(|at| Warp::new(program, at)));
    let mut seed = report.kernels;
    for at in 0..width * height {
        // No kernel may count on the order of its blocks either.
        let block = if report.kernels.is_multiple_of(2) { at } else { width * height - 1 - at };
        spaces.shared.fill(0xff);
        let place = [block % width, block / width, threads, width, height];
        warps.iter_mut().for_each(|warp| warp.start(place));
        let mut vote = false;
        loop {
            for last in 1..warps.len() {
                seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
                warps.swap(last, (seed >> 33) as usize % (last + 1));
            }
            let stops = warps.iter_mut().map(|warp| warp.resume(program, &mut spaces, vote));
            let stops = stops.collect::<Result<Vec<_>, _>>()?;
            vote = stops.contains(&Stop::Barrier { vote: true });
            match stops.iter().filter(|&it| *it == Stop::End).count() {
                0 => {}
                ended if ended == warps.len() => break,
                _ => return Err(Fault::Misuse("some warps never reach a barrier".into())),
            }
        }
    }
    report.read_bytes += spaces.global.read_bytes;
    report.written_bytes += spaces.global.written_bytes;
    Ok(())
}

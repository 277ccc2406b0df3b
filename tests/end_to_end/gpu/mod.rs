//! CUDA artifacts, on the simulated GPU.

mod budgets;
mod deferred;
mod doctor;
mod failures;
mod generate;
mod graphs;
mod interpreted;
mod large;
mod libraries;
mod libtorch;
mod loading;
mod neighbours;
mod offload;
mod paged;
mod refusals;
mod sharing;
mod weights;

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use aotload::{Model, Tensor};
use simgpu::harness::Simulator;

use crate::command;

/// Its cubins lie beside it.
const STATIC: &str = "cuda/2.6-f32-static.so";
const PACKAGE: &str = "cuda/2.11-bf16.pt2";
const EMBEDDED: &str = "cuda/2.16-f32-embedded.so";
const ONLY_CUBLAS: &str = "cuda/2.11-only-cublas.so";
/// Of format 2, with int4 weights. It stands for users' stored packages, and is never remade.
const PAGED: &str = "cuda/2.16-format-2.pt2";
const LANGUAGE_MODELS: [&str; 3] = [STATIC, PACKAGE, EMBEDDED];

/// [`command::generate`] on a simulator.
fn generate(simulator: &Simulator, artifact: &Path, flags: &str) -> Command {
    let plain = command::generate(artifact, flags);
    let mut command = simulator.command(plain.get_program());
    command.args(plain.get_args());
    command
}

/// Reads each constant back through the container's own tensor, and compares with torch's.
#[track_caller]
fn assert_every_byte_arrived(model: &Model, artifact: &Path) {
    let checksums = fs::read(artifact.with_extension("checksums.json")).unwrap();
    let expected: HashMap<String, u32> = serde_json::from_slice(&checksums).unwrap();
    let found = model.constants().iter().map(|constant| {
        let bytes = model.read_constant(constant.name()).unwrap().to_bytes().unwrap();
        (constant.name().to_owned(), crc32fast::hash(&bytes))
    });
    assert_eq!(found.collect::<HashMap<_, _>>(), expected, "{artifact:?}");
}

fn fetched(tensors: &[Tensor]) -> Result<Vec<Vec<u8>>, aotload::Error> {
    tensors.iter().map(Tensor::to_bytes).collect()
}

fn bytes_of(tensors: &[Tensor]) -> Vec<Vec<u8>> {
    fetched(tensors).unwrap()
}

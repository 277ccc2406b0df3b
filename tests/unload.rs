//! Dropping a model gives back everything, and running one accumulates nothing.
//!
//! Each test counts what its process holds, so `inside` gives each a process of its own.

use std::fs;
use std::path::{Path, PathBuf};

use aotload::MemoryUse;
use aotload::{DType, LoadOptions, Model, Tensor};
use simgpu::harness::{inside, report};

/// One of each version, among them those whose appended weights torch never unmaps.
const ON_CPU: [&str; 4] = [
    "artifacts/2.6-f32-static.so",
    "artifacts/2.8-f16-appended.so",
    "artifacts/2.11-f32-appended.pt2",
    "artifacts/2.16-f32-biased.so",
];
/// Before 2.16, torch never unloads their GPU modules.
const ON_GPU: [&str; 3] =
    ["cuda/2.6-f32-static.so", "cuda/2.11-bf16.pt2", "cuda/2.16-f32-embedded.so"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn load(options: &LoadOptions, name: &str) -> Result<Model, aotload::Error> {
    // SAFETY: these are the project's own artifacts, and get their kind of input.
    unsafe { options.clone().check_inputs(false).load(fixture(name)) }
}

fn step(model: &mut Model, token: i32) -> Result<Vec<Tensor>, aotload::Error> {
    model.run(&[Tensor::from_slice(&[1, 1], &[token])?, Tensor::from_slice(&[1], &[0i32])?])
}

/// The mappings, the open descriptors and the resident bytes of this process.
fn held() -> ([usize; 2], u64) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("aotload-image") && !maps.contains("/fixtures/"), "{maps}");
    let counts = [maps.lines().count(), fs::read_dir("/proc/self/fd").unwrap().count()];
    (counts, MemoryUse::now().host_bytes)
}

/// The first cycles open the system's libraries, start the OpenMP team and fill the allocator's
/// caches, which all stay.
fn assert_flat(cycles: usize, cycle: impl Fn(usize)) {
    (0..24).for_each(&cycle);
    let (counts, resident) = held();
    (0..cycles).for_each(&cycle);
    let (counts_after, resident_after) = held();
    let growth = resident_after as i64 - resident as i64;
    eprintln!(
        "{cycles} cycles: mappings and descriptors {counts:?} to {counts_after:?}, {growth:+} bytes"
    );
    assert_eq!(counts_after, counts);
    assert!(growth < 512 << 10);
}

#[test]
fn a_thousand_cycles_on_the_cpu_leave_nothing() {
    inside("", || {
        assert_flat(1000, |cycle| {
            let mut model = load(&LoadOptions::new(), ON_CPU[cycle % 4]).unwrap();
            step(&mut model, 1).unwrap();
            step(&mut model, 9999).unwrap_err();
        });
    });
}

#[test]
fn folded_constants_are_freed() {
    inside("", || {
        assert_flat(100, |_| {
            let model = load(&LoadOptions::new(), "artifacts/2.11-operators.so").unwrap();
            assert_eq!(model.working_memory().held_bytes as usize, 11 * 37 * DType::F32.size());
        });
    });
}

#[test]
fn a_hundred_cycles_on_a_gpu_leave_nothing_also_with_offload_and_refusals() {
    inside("--kernels skip", || {
        let tight =
            LoadOptions::new().readers(1).reserve(4 << 20).device_memory((4 << 20) + (80 << 10));
        assert_flat(100, |cycle| {
            let name = ON_GPU[cycle % 3];
            let options =
                if cycle % 2 == 0 { LoadOptions::new() } else { tight.clone().offload(true) };
            step(&mut load(&options, name).unwrap(), 1).unwrap();
            load(&tight, name).unwrap_err();
            report().assert_clean();
        });
    });
}

fn assert_runs_accumulate_nothing(name: &str, runs: usize) {
    let mut model = load(&LoadOptions::new().threads(1), name).unwrap();
    step(&mut model, 1).unwrap();
    let before = model.working_memory();
    assert_eq!((before.live_tensors, before.held_bytes), (model.constants().len(), 0));
    let kept = step(&mut model, 1).unwrap();
    assert!(model.working_memory().held_bytes > 0);
    drop(kept);
    (0..runs).for_each(|_| drop(step(&mut model, 1).unwrap()));
    assert_eq!(model.working_memory(), before);
}

#[test]
fn a_hundred_thousand_runs_leave_the_live_tensors_flat() {
    inside("", || assert_runs_accumulate_nothing("artifacts/2.6-bf16.pt2", 100_000));
}

#[test]
fn runs_on_a_gpu_leave_the_live_tensors_flat() {
    inside("--kernels skip", || assert_runs_accumulate_nothing(ON_GPU[1], 300));
}

//! Dropping a model gives back its code, its mappings and its descriptors.

use std::fs;
use std::path::{Path, PathBuf};

use aotload::{LoadOptions, Tensor};

fn load_run_fail_and_drop(artifact: &Path) {
    // SAFETY: these are the project's own language models, with their kind of input.
    let mut model = unsafe { LoadOptions::new().check_inputs(false).load(artifact) }.unwrap();
    let mut run = |token: i32| {
        let inputs = [Tensor::from_slice(&[1, 1], &[token]), Tensor::from_slice(&[1], &[0i32])];
        model.run(&inputs.map(Result::unwrap))
    };
    run(1).unwrap();
    run(9999).unwrap_err();
}

/// The mappings and the open descriptors of this process.
fn held() -> [usize; 2] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("aotload-image") && !maps.contains("/fixtures/"), "{maps}");
    [maps.lines().count(), fs::read_dir("/proc/self/fd").unwrap().count()]
}

#[test]
fn nothing_is_left_of_a_dropped_model() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/artifacts");
    let names =
        ["2.6-f32-static.so", "2.8-f16-appended.so", "2.11-f32-appended.pt2", "2.16-f32-biased.so"];
    let artifacts: [PathBuf; 4] = names.map(|name| folder.join(name));
    let cycle = || artifacts.iter().for_each(|artifact| load_run_fail_and_drop(artifact));
    // The first cycle opens the system's libraries and starts the OpenMP team, which both stay.
    cycle();
    let before = held();
    (0..20).for_each(|_| cycle());
    assert_eq!(held(), before);
}

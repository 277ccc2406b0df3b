//! `aotload doctor`, and the checks of a first load.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::*;
use crate::command::{assert_refused, json, succeed};
use crate::fixtures;

const WRONG_KERNEL: &str = "--miscompile matvec_of_one/add.f32/sub.f32";

fn on(simulator: &Simulator, cache: &Path, words: &str) -> Command {
    let mut command = simulator.command(env!("CARGO_BIN_EXE_aotload"));
    command.args(words.split(' ')).env("AOTLOAD_CACHE", cache);
    command
}

fn subjects(report: &Value, passed: bool) -> Vec<&str> {
    let findings = report["findings"].as_array().unwrap().iter();
    findings.filter(|it| it["passed"] == passed).map(|it| it["subject"].as_str().unwrap()).collect()
}

#[test]
fn a_sound_machine_passes() {
    let (simulator, cache) = (Simulator::new(""), tempfile::tempdir().unwrap());
    let report = json(&mut on(&simulator, cache.path(), "doctor"));
    for subject in ["AVX2", "storage", "bus", "GPU memory", "cuBLAS", "paged attention", "graph"] {
        assert!(subjects(&report, true).contains(&subject), "{report}");
    }
    simulator.report().assert_clean();
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_wrong_kernel_and_a_missing_gpu_fail() {
    let cache = tempfile::tempdir().unwrap();
    for (options, failures) in [
        (WRONG_KERNEL, &["torch's int8 and int4", "format 2's int8 and int4"][..]),
        ("--driver none", &["GPU"]),
    ] {
        let command =
            &mut on(&Simulator::new(options), cache.path(), "doctor --device cuda --json");
        let output = command.output().unwrap();
        assert_eq!(subjects(&serde_json::from_slice(&output.stdout).unwrap(), false), failures);
        assert_eq!(output.status.code(), Some(1));
    }
}

#[test]
fn the_first_load_on_a_card_and_driver_checks_the_kernels_that_it_needs() {
    let cache = tempfile::tempdir().unwrap();
    let load = |simulator: &Simulator| {
        let mut command = on(simulator, cache.path(), "generate --prompt-ids 1 --max-new-tokens 0");
        command.arg(fixtures::path("cuda/2.16-format-2.pt2"));
        command
    };
    let card = |options: &str| Simulator::new(&format!("--check-kernels yes {options}"));
    for _ in 0..2 {
        let wrong = card(WRONG_KERNEL);
        assert_refused(&mut load(&wrong), &["fail their check", "Simulated GPU", "aotload doctor"]);
        wrong.report().assert_clean();
    }
    let kernels_run = |options| {
        let simulator = card(options);
        succeed(&mut load(&simulator));
        simulator.report().kernels
    };
    assert!(kernels_run("--miscompile depthwise/fma.rn.f32/add.f32") > 0);
    assert_eq!(kernels_run(""), 0);
    assert!(kernels_run("--driver 13.1") > 0);
}

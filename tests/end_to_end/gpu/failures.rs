//! A driver that fails.

use aotload::{ErrorKind, LoadMode, LoadOptions};
use simgpu::harness::{fail_call, inside, report};

use super::budgets::offloading_beyond;
use super::*;
use crate::command::{assert_refused, json, succeed};
use crate::fixtures::{self, load, logits, try_load};

const REGISTER: &str = "cuMemHostRegister_v2";

#[test]
fn a_failure_at_each_call_of_a_load_is_an_error_and_leaves_nothing() {
    assert_each_failure_of_a_load_leaves_nothing("");
}

#[test]
fn the_same_holds_where_the_driver_allocates_the_pinned_memory() {
    assert_each_failure_of_a_load_leaves_nothing("--register 0");
}

fn assert_each_failure_of_a_load_leaves_nothing(simulator: &str) {
    inside(simulator, || {
        let mut failed_calls = Vec::new();
        let resident = LANGUAGE_MODELS.map(|name| (name, LoadOptions::new()));
        for (name, options) in resident.into_iter().chain([(PACKAGE, offloading_beyond(60))]) {
            let artifact = fixtures::path(name);
            for number in 1.. {
                fail_call(number);
                let options = options.clone().chunk_bytes(32 << 10).readers(2);
                let outcome = try_load(options, &artifact);
                let failed_call = report().failed_call;
                fail_call(0);
                let has_no_way_round = failed_call.as_ref().is_some_and(|it| it != REGISTER);
                assert_eq!(outcome.is_err(), has_no_way_round, "{number}: {failed_call:?}");
                drop(outcome);
                report().assert_clean();
                let Some(failed_call) = failed_call else { break };
                failed_calls.push(failed_call);
            }
        }
        let count = failed_calls.len();
        failed_calls.sort();
        failed_calls.dedup();
        eprintln!("{count} loads failed, at {} different functions", failed_calls.len());
        assert!(failed_calls.len() > 20, "{failed_calls:?}");
    });
}

#[test]
fn a_failure_at_each_call_of_a_run_is_an_error_and_the_model_stays_usable() {
    inside("--kernels skip", || {
        for artifact in LANGUAGE_MODELS.map(fixtures::path) {
            let mut model = load(&artifact);
            for number in 1.. {
                fail_call(number);
                let outcome = logits(&mut model, &[1], 0);
                let failed_call = report().failed_call;
                fail_call(0);
                assert_eq!(outcome.is_err(), failed_call.is_some(), "{number}: {failed_call:?}");
                logits(&mut model, &[1], 0).unwrap();
                if failed_call.is_none() {
                    assert!(number > 50);
                    break;
                }
            }
        }
        report().assert_clean();
    });
}

#[test]
fn a_device_assert_is_reported_as_a_poisoned_context_from_then_on() {
    inside("--kernels skip --assert-at 5", || {
        let artifact = fixtures::path(PACKAGE);
        let mut model = load(&artifact);
        let runs = [(); 2].map(|()| logits(&mut model, &[1], 0).unwrap_err());
        drop(model);
        for error in runs.into_iter().chain(try_load(LoadOptions::new(), &artifact).err()) {
            assert!(matches!(error.kind(), ErrorKind::GpuPoisoned(_)), "{error}");
            assert!(error.to_string().contains("device-side assert"), "{error}");
        }
    });
}

#[test]
fn every_code_that_cuda_h_calls_fatal_is_a_poisoned_context() {
    for code in [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911] {
        let simulator = Simulator::new(&format!("--kernels skip --assert-at 1 --fault {code}"));
        let mut command = generate(&simulator, &fixtures::path(PACKAGE), "--prompt-ids 1");
        assert_refused(&mut command, &["poisoned", &format!("CUDA error {code}")]);
    }
}

#[test]
fn where_registering_is_refused_the_drivers_own_pinned_memory_serves_every_mode() {
    inside("--kernels skip --register 16KiB", || {
        let artifact = fixtures::path(EMBEDDED);
        for mode in [LoadMode::Mmap, LoadMode::Read, LoadMode::Direct] {
            for (chunk_bytes, pinned_by) in [
                (8 << 10, &["cuMemHostAlloc", "cuMemHostRegister"][..]),
                (32 << 10, &["cuMemHostAlloc"]),
                (1 << 20, &["cuMemHostAlloc"]),
            ] {
                let options = offloading_beyond(60).load_mode(mode).chunk_bytes(chunk_bytes);
                let mut model = try_load(options, &artifact).unwrap();
                assert_eq!(model.report().gpu.as_ref().unwrap().pinned_by, pinned_by);
                assert_every_byte_arrived(&model, &artifact);
                logits(&mut model, &[1, 2], 0).unwrap();
            }
        }
        report().assert_clean();
    });
}

#[test]
fn the_report_says_how_memory_was_pinned() {
    for (options, call) in [("", "cuMemHostRegister"), ("--register 0", "cuMemHostAlloc")] {
        let (simulator, flags) = (Simulator::new(options), "--prompt-ids 1 --max-new-tokens 0");
        let command = || generate(&simulator, &fixtures::path(PACKAGE), flags);
        assert_eq!(json(&mut command())["load"]["gpu"]["pinned_by"], serde_json::json!([call]));
        assert_eq!(succeed(&mut command()).1.contains("by cuMemHostAlloc"), !options.is_empty());
    }
}

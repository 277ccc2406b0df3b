//! A driver that fails.

use aotload::{ErrorKind, LoadOptions};
use simgpu::harness::{fail_call, inside, report};

use super::budgets::offloading_beyond;
use super::*;
use crate::fixtures::{self, load, logits, try_load};

#[test]
fn a_failure_at_each_call_of_a_load_is_an_error_and_leaves_nothing() {
    inside("", || {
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
                assert_eq!(outcome.is_err(), failed_call.is_some(), "{number}: {failed_call:?}");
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

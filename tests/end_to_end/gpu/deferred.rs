//! Weights that are given after the load. They take no memory before, and exist once after.

use aotload::{ErrorKind, LoadOptions, Model, Tensor};
use simgpu::harness::{fail_call, inside, report};

use super::weights::{ARTIFACT, assert_right};
use crate::answers::Answers;
use crate::fixtures::{self, try_load, weights_of};

const NAMES: [&str; 4] = ["odd", "bias", "view", "wide"];
/// With the padding between them.
const WEIGHT_BYTES: usize = 182_660;

fn deferred(options: LoadOptions) -> Model {
    try_load(options.defer_weights(true), &fixtures::path(ARTIFACT)).unwrap()
}

fn weight(name: &str) -> Tensor {
    Answers::from_file(&weights_of(ARTIFACT)).tensor(name).unwrap()
}

fn allocations() -> usize {
    report().live.get("allocations").copied().unwrap_or(0)
}

#[test]
fn none_is_allocated_until_a_checkpoint_brings_it() {
    inside("", || {
        let mut model = deferred(LoadOptions::new());
        assert_eq!((report().peak_allocated_bytes, report().uploaded_bytes), (0, 0));
        assert_eq!(model.report().gpu.as_ref().unwrap().resident_bytes, 0);
        assert_eq!(model.read_constant("bias").unwrap().to_vec::<f32>().unwrap(), [0.0; 11]);

        model.replace_weights(&[weights_of(ARTIFACT)]).unwrap();
        let seen = report();
        assert_eq!((seen.peak_allocated_bytes, seen.uploaded_bytes), (WEIGHT_BYTES, WEIGHT_BYTES));
        assert_right(&mut model);
        drop(model);
        report().assert_clean();
    });
}

#[test]
fn they_can_be_written_one_at_a_time() {
    inside("", || {
        let mut model = deferred(LoadOptions::new());
        for name in NAMES {
            let error = model.run(&[]).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::ConstantsMissing(_)), "{error}");
            let (values, bytes) = (weight(name), |it: &Tensor| it.to_bytes().unwrap());
            model.write_constants(&[(name, &values), (name, &values)]).unwrap();
            assert_eq!(bytes(&model.read_constant(name).unwrap()), bytes(&values));
        }
        assert!(report().peak_allocated_bytes <= WEIGHT_BYTES);
        assert_right(&mut model);
    });
}

#[test]
fn they_must_fit_when_they_are_given_or_else_are_offloaded() {
    inside("", || {
        let tight = LoadOptions::new().device_memory(150_000).reserve(100_000);
        let mut model = deferred(tight.clone());
        model.write_constants(&[("view", &weight("view"))]).unwrap();
        let error = model.replace_weights(&[weights_of(ARTIFACT)]).unwrap_err();
        let ErrorKind::DoesNotFit(shortfall) = error.kind() else { panic!("{error}") };
        assert_eq!(shortfall.budget_bytes, Some(150_000 - 1628));

        let mut model = deferred(tight.offload(true));
        model.replace_weights(&[weights_of(ARTIFACT)]).unwrap();
        assert_right(&mut model);
    });
}

#[test]
fn a_failure_while_they_are_given_keeps_none_of_them() {
    inside("", || {
        let mut model = deferred(LoadOptions::new());
        fail_call(24);
        model.replace_weights(&[weights_of(ARTIFACT)]).unwrap_err();
        assert_eq!((report().count("cuMemAlloc_v2"), allocations()), (1, 0));
        model.replace_weights(&[weights_of(ARTIFACT)]).unwrap();
        assert_right(&mut model);
    });
}

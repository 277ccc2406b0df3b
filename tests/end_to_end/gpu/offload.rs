//! What crosses the bus when weights are offloaded to host memory, or stay in storage.

use aotload::{ErrorKind, LoadOptions};
use simgpu::harness::{inside, report};

use super::budgets::offloading_beyond;
use super::*;
use crate::answers::Answers;
use crate::fixtures::{self, logits, try_load};
use crate::streaming::{least_of, replayed};

/// With nothing on the GPU that can leave it, and `spare` bytes of host memory beyond the least.
pub fn from_storage(options: LoadOptions, artifact: &Path, spare: u64) -> Model {
    let refusal = try_load(options.clone().memory(0), artifact).unwrap_err();
    let model = try_load(options.memory(least_of(Some(refusal.kind())) + spare), artifact).unwrap();
    assert!(model.report().gpu.as_ref().unwrap().mapped_bytes > 0);
    model
}

#[test]
fn an_offloaded_byte_crosses_the_bus_once_in_a_call_from_either_place() {
    inside("", || {
        let artifact = &fixtures::path(ONLY_CUBLAS);
        let inputs = Answers::of(artifact).calls().remove(0).inputs;
        let crossing = |mut model: Model| {
            let before = report();
            let outputs = bytes_of(&model.run(&inputs).unwrap());
            let after = report();
            assert_eq!(after.multiplied_on_host_bytes, 0);
            let bytes = |it: simgpu::Report| (it.uploaded_bytes + it.fetched_bytes) as u64;
            (bytes(after) - bytes(before), outputs)
        };
        let resident = try_load(offloading_beyond(1000), artifact).unwrap();
        // A kernel of ours reads the bias where it lies.
        let matrices = resident.constants().iter().filter(|it| it.shape().len() > 1);
        let weights: u64 = matrices.map(|it| it.bytes()).sum();
        let (for_inputs, expected) = crossing(resident);
        let pinned = try_load(offloading_beyond(0), artifact).unwrap();
        let stored = [0, 150 << 10].map(|it| from_storage(offloading_beyond(0), artifact, it));
        for model in [pinned].into_iter().chain(stored) {
            let (bytes, outputs) = crossing(model);
            assert!(outputs == expected);
            assert_eq!(bytes - for_inputs, weights);
        }
        report().assert_clean();
    });
}

#[test]
fn weights_in_storage_can_be_read_and_written_and_no_kernel_gets_their_address() {
    inside("--kernels skip", || {
        let artifact = &fixtures::path(EMBEDDED);
        let mut model = from_storage(offloading_beyond(57), artifact, 60 << 10);
        assert_every_byte_arrived(&model, artifact);
        logits(&mut model, &[1, 2], 0).unwrap();
        assert!(model.storage_reads().unwrap().bytes > 0);
        drop(model);

        let artifact = &fixtures::path(ONLY_CUBLAS);
        let resident = try_load(offloading_beyond(1000), artifact).unwrap();
        let [resident, stored] =
            [resident, from_storage(offloading_beyond(0), artifact, 150 << 10)].map(|mut model| {
                let matrix =
                    model.constants().iter().find(|it| it.shape().len() == 2).unwrap().clone();
                let zeros = Tensor::zeros(matrix.dtype(), matrix.shape()).unwrap();
                model.write_constants(&[(matrix.name(), &zeros)]).unwrap();
                replayed(&mut model, artifact)
            });
        assert!(resident == stored);
        report().assert_clean();
    });
}

#[test]
fn a_driver_that_lists_no_parameters_needs_all_of_it_pinned() {
    inside("--driver 12.2 --cublas 12.2", || {
        let artifact = &fixtures::path(ONLY_CUBLAS);
        let refusal = try_load(offloading_beyond(0).memory(0), artifact).unwrap_err();
        let &ErrorKind::BudgetTooSmall { least_bytes, .. } = refusal.kind() else {
            panic!("{refusal}")
        };
        let model = try_load(offloading_beyond(0).memory(least_bytes), artifact).unwrap();
        assert_eq!(model.report().gpu.as_ref().unwrap().mapped_bytes, 0);
    });
}

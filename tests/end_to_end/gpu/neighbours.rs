//! Two models at once, and tensors that go from one to the other.

use aotload::{Device, LoadOptions, Model, RawParts, Tensor};
use simgpu::harness::{inside, report};

use super::{ONLY_CUBLAS, bytes_of};
use crate::answers::Answers;
use crate::fixtures::{self, try_load};

fn load_on(index: usize) -> Model {
    try_load(LoadOptions::new().device(Device::Cuda(index)), &fixtures::path(ONLY_CUBLAS)).unwrap()
}

fn recorded_inputs() -> Vec<Tensor> {
    Answers::of(&fixtures::path(ONLY_CUBLAS)).calls().swap_remove(0).inputs
}

/// A result of `model`, viewed as a first input whose elements are `step` apart.
fn input_made_by(model: &mut Model, step: usize) -> Tensor {
    let inputs = recorded_inputs();
    let (wide, shape) = (model.run(&inputs).unwrap().swap_remove(2), inputs[0].shape().to_vec());
    assert!(step * shape.iter().product::<usize>() <= wide.shape().iter().product());
    let strides = vec![step * shape[1] * shape[2], step * shape[2], step];
    // SAFETY: the view lies in the result, which it keeps.
    unsafe { model.borrow_tensor(&RawParts { shape, strides, ..wide.raw_parts() }, wide) }.unwrap()
}

#[test]
fn on_one_card_they_share_the_device_and_no_tensor_crosses_the_bus() {
    inside("", || {
        let (mut first, mut second) = (load_on(0), load_on(0));
        assert_eq!(report().count("cuDevicePrimaryCtxRetain"), 1);
        assert_ne!(first.cuda_stream(), second.cuda_stream());
        let half = recorded_inputs().swap_remove(1);
        // The first call shows that it leaves its inputs as they are.
        second.run(&recorded_inputs()).unwrap();
        for step in [1, 2] {
            let (input, before) = (input_made_by(&mut first, step), report());
            let outputs = second.run(&[input.clone(), half.clone()]).unwrap();
            assert_eq!(report().downloaded_bytes, before.downloaded_bytes);
            let uploaded = report().uploaded_bytes - before.uploaded_bytes;
            assert_eq!(uploaded, half.to_bytes().unwrap().len());
            let expected = second.run(&[input.to_host().unwrap(), half.clone()]).unwrap();
            assert_eq!(bytes_of(&outputs), bytes_of(&expected));
        }

        let row = first.run(&recorded_inputs()).unwrap()[1].select(0, 1).unwrap();
        drop(first);
        let before = report().downloaded_bytes;
        second.write_constants(&[("bias", &row)]).unwrap();
        assert_eq!(report().downloaded_bytes, before);
        assert_eq!(bytes_of(&[second.read_constant("bias").unwrap()]), bytes_of(&[row]));
        drop(second);
        report().assert_clean();
    });
}

#[test]
fn between_two_cards_a_tensor_goes_by_way_of_the_host() {
    inside("", || {
        let (mut first, mut second) = (load_on(0), load_on(1));
        let inputs = [input_made_by(&mut first, 1), recorded_inputs().swap_remove(1)];
        let outputs = second.run(&inputs).unwrap();
        assert!(outputs.iter().all(|output| output.device() == Device::Cuda(1)));
        assert_eq!(bytes_of(&outputs), bytes_of(&first.run(&inputs).unwrap()));
        drop((first, second, inputs, outputs));
        report().assert_clean();
    });
}

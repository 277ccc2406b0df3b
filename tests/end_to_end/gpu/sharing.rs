//! Loads of the same checkpoint, which hold one copy of it on a GPU.

use std::fs;
use std::path::Path;

use aotload::{Device, LoadOptions, Model};
use simgpu::harness::{inside, report};

use super::weights::{ARTIFACT, assert_right};
use crate::answers::Answers;
use crate::fixtures::{self, scratch, try_load, weights_of};
use crate::weights::zeroed;

fn load(options: LoadOptions, weights: &Path) -> Model {
    try_load(options.weights(weights), &fixtures::path(ARTIFACT)).unwrap()
}

fn usual() -> Model {
    load(LoadOptions::new(), &weights_of(ARTIFACT))
}

fn shared_bytes(model: &Model) -> u64 {
    model.report().gpu.as_ref().unwrap().shared_bytes
}

#[test]
fn the_second_load_needs_no_room_for_them_and_outlives_the_first() {
    inside("", || {
        let (first, before) = (usual(), report());
        let tight = LoadOptions::new().reserve(100_000).device_memory(110_000);
        let mut second = load(tight, &weights_of(ARTIFACT));
        assert!(shared_bytes(&first) == 0 && shared_bytes(&second) > 180_000);
        assert!(report().uploaded_bytes - before.uploaded_bytes < 2000);
        assert!(report().peak_allocated_bytes - before.peak_allocated_bytes < 2000);
        drop(first);
        assert_right(&mut second);
        assert_eq!(shared_bytes(&usual()), shared_bytes(&second));
        drop(second);
        report().assert_clean();
        assert_eq!(shared_bytes(&usual()), 0);
    });
}

#[test]
fn changing_the_weights_of_one_model_leaves_those_of_the_others() {
    inside("", || {
        let zeros = zeroed(&weights_of(ARTIFACT));
        let zero = Answers::from_file(&zeros.path).tensor("wide").unwrap();
        let changes: [&dyn Fn(&mut Model); 2] =
            [&|model| model.replace_weights(&[&zeros.path]).unwrap(), &|model| {
                model.write_constants(&[("wide", &zero)]).unwrap()
            }];
        for (change, changed) in changes.iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let mut models = [usual(), usual()];
            change(&mut models[changed]);
            let wide = models[changed].read_constant("wide").unwrap();
            assert_eq!(wide.to_bytes().unwrap(), zero.to_bytes().unwrap());
            assert_right(&mut models[1 - changed]);
            assert_right(&mut usual());
        }
        // Alone, it is changed in place, and so is no longer what the file has.
        for change in changes {
            let mut alone = usual();
            change(&mut alone);
            assert_right(&mut usual());
        }
        report().assert_clean();
    });
}

#[test]
fn another_card_and_a_rewritten_file_get_their_own() {
    inside("", || {
        let _first = usual();
        let elsewhere = load(LoadOptions::new().device(Device::Cuda(1)), &weights_of(ARTIFACT));
        assert_eq!(shared_bytes(&elsewhere), 0);

        let zeros = fs::read(&zeroed(&weights_of(ARTIFACT)).path).unwrap();
        let file = scratch("weights.safetensors", zeros);
        let _old = load(LoadOptions::new(), &file.path);
        fs::write(&file.path, fs::read(weights_of(ARTIFACT)).unwrap()).unwrap();
        assert_right(&mut load(LoadOptions::new(), &file.path));
    });
}

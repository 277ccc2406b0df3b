//! Weights from a checkpoint, and from other packagings, on their way to the GPU.

use aotload::{ErrorKind, LoadMode, LoadOptions};
use simgpu::harness::{fail_call, inside, report};
use zip::CompressionMethod::Deflated;
use zip::write::SimpleFileOptions;

use super::{PACKAGE, assert_every_byte_arrived};
use crate::against_torch::assert_model_replays;
use crate::answers::Answers;
use crate::fixtures::{self, *};
use crate::weights::{changed, zeroed};

pub const ARTIFACT: &str = "cuda/2.11-weightless.so";

pub fn assert_right(model: &mut aotload::Model) {
    let artifact = fixtures::path(ARTIFACT);
    assert_every_byte_arrived(model, &artifact);
    assert_model_replays(model, &artifact, &Answers::of(&artifact));
}

/// With `offloads`, the largest weight stays on the host.
fn options(offloads: bool) -> LoadOptions {
    match offloads {
        true => LoadOptions::new().device_memory(150_000).reserve(100_000).offload(true),
        false => LoadOptions::new(),
    }
}

#[test]
fn shards_are_streamed_in_every_mode() {
    inside("", || {
        let shard = |keep: usize| {
            changed(&weights_of(ARTIFACT), |all| {
                *all = all.drain(..).skip(keep).step_by(2).collect()
            })
        };
        let shards = [shard(0), shard(1)];
        for (mode, offloads) in [(LoadMode::Read, false), (LoadMode::Mmap, true)] {
            let options =
                options(offloads).load_mode(mode).weights(&shards[0].path).weights(&shards[1].path);
            assert_right(&mut try_load(options, &fixtures::path(ARTIFACT)).unwrap());
        }
        report().assert_clean();
    });
}

#[test]
fn a_replacement_goes_over_the_old_weights_and_spares_their_neighbours() {
    inside("", || {
        let (zeros, right) =
            (zeroed(&weights_of(ARTIFACT)), Answers::from_file(&weights_of(ARTIFACT)));
        for offloads in [false, true] {
            let mut model =
                try_load(options(offloads).weights(&zeros.path), &fixtures::path(ARTIFACT))
                    .unwrap();
            let allocations = report().count("cuMemAlloc_v2");
            let written = ["bias", "wide"].map(|name| (name, right.tensor(name).unwrap()));
            model.write_constants(&written.each_ref().map(|(name, it)| (*name, it))).unwrap();
            let rest = changed(&weights_of(ARTIFACT), |all| {
                all.retain(|it| it.0 == "odd" || it.0 == "view")
            });
            model.replace_weights(&[&rest.path]).unwrap();
            assert_eq!(report().count("cuMemAlloc_v2"), allocations);
            assert_right(&mut model);
            model.replace_weights(&[&zeros.path]).unwrap();
            model.replace_weights(&[weights_of(ARTIFACT)]).unwrap();
            assert_right(&mut model);
        }
        report().assert_clean();
    });
}

#[test]
fn after_a_replacement_that_fails_nothing_runs_until_it_is_repeated() {
    inside("", || {
        let (zeros, artifact) = (zeroed(&weights_of(ARTIFACT)), fixtures::path(ARTIFACT));
        let mut model = try_load(LoadOptions::new().weights(&zeros.path), &artifact).unwrap();
        fail_call(12);
        model.replace_weights(&[weights_of(ARTIFACT)]).unwrap_err();
        let error = model.run(&Answers::of(&artifact).calls()[0].inputs).unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Execution(why) if why.contains("replace_weights")),
            "{error}"
        );
        model.replace_weights(&[weights_of(ARTIFACT)]).unwrap();
        assert_right(&mut model);
    });
}

#[test]
fn a_folder_and_a_compressed_package_bring_their_kernels() {
    inside("--kernels skip", || {
        let folder = tempfile::tempdir().unwrap();
        crate::packages::unzip(PACKAGE, folder.path());
        let deflated = zip_with(
            &members_of(PACKAGE),
            SimpleFileOptions::default().compression_method(Deflated),
        );
        for path in [folder.path(), &scratch("model.pt2", deflated).path] {
            let mut model = load(path);
            assert_every_byte_arrived(&model, &fixtures::path(PACKAGE));
            logits(&mut model, &[1, 2], 0).unwrap();
        }
    });
}

#[test]
fn buffers_get_their_first_values_back() {
    inside("", || {
        let mut model = try_load(LoadOptions::new(), &fixtures::path(PACKAGE)).unwrap();
        let initial = model.initial_buffers().unwrap();
        let cache = model.constants().iter().find(|it| it.is_kv_cache()).unwrap().clone();
        let ones = aotload::Tensor::from_bytes(
            cache.dtype(),
            cache.shape(),
            &vec![1; cache.bytes() as usize],
        );
        model.write_constants(&[(cache.name(), &ones.unwrap())]).unwrap();
        model.restore_buffers(&initial).unwrap();
        assert_every_byte_arrived(&model, &fixtures::path(PACKAGE));
    });
}

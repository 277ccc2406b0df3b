//! Streaming the weights, through the library.

use std::fs;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::thread;

use aotload::{Constant, Device, ErrorKind, LoadMode, LoadOptions, Tensor};
use simgpu::harness::{inside, report};

use super::*;
use crate::against_torch::{assert_close, assert_model_replays};
use crate::answers::Answers;
use crate::fixtures::{self, load, logits, read, try_load};

const MODES: [LoadMode; 3] = [LoadMode::Mmap, LoadMode::Read, LoadMode::Direct];

#[test]
fn every_byte_arrives_in_every_mode_and_ring() {
    inside("", || {
        for artifact in [STATIC, PACKAGE, EMBEDDED, ONLY_CUBLAS].map(fixtures::path) {
            for mode in MODES {
                for (chunk_bytes, readers) in [(0, 0), (4096, 1), (5000, 7), (64 << 10, 2)] {
                    let options = LoadOptions::new().chunk_bytes(chunk_bytes).readers(readers);
                    let model = try_load(options.load_mode(mode), &artifact).unwrap();
                    assert_eq!(model.report().gpu.as_ref().unwrap().upload.mode, mode);
                    assert_every_byte_arrived(&model, &artifact);
                }
            }
        }
        report().assert_clean();
    });
}

#[test]
fn cublas_gives_torchs_results_on_the_second_device() {
    inside("", || {
        let artifact = fixtures::path(ONLY_CUBLAS);
        let mut model = try_load(LoadOptions::new().device(Device::Cuda(1)), &artifact).unwrap();
        assert_model_replays(&mut model, &artifact, &Answers::of(&artifact));
        assert_eq!((model.report().device, report().peak_bytes[0]), (Device::Cuda(1), 0));
    });
}

#[test]
fn only_what_a_view_reaches_is_uploaded_and_small_constants_share_a_copy() {
    inside("", || {
        let model = load(&fixtures::path(ONLY_CUBLAS));
        let mut lens: Vec<u64> = model.constants().iter().map(Constant::bytes).collect();
        assert_eq!(lens, [222, 44, 1628, 180_356]);
        // The view's whole storage is in the file.
        assert!(model.report().weight_bytes > 250_000);
        lens[..3].iter_mut().for_each(|len| *len = len.next_multiple_of(256));
        let (seen, expected) = (report(), lens.iter().sum());
        assert_eq!((seen.uploaded_bytes as u64, seen.count("cuMemcpyHtoDAsync_v2")), (expected, 1));
        assert_eq!(model.report().memory.device_bytes, expected);
        assert_eq!(seen.peak_allocated_bytes as u64, expected);
        let change = model.report().gpu.as_ref().unwrap().free_memory_change_bytes;
        assert_eq!(change as usize, seen.used_bytes[0] - seen.context_bytes);
    });
}

/// A copy on the file system of the build, since the temporary folder may lack `O_DIRECT`.
fn copy_on_disk(artifact: &str) -> tempfile::NamedTempFile {
    let copy = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(&copy, read(artifact)).unwrap();
    copy
}

#[test]
fn progress_counts_up_to_the_total_and_can_cancel() {
    inside("", || {
        let (artifact, seen) = (fixtures::path(PACKAGE), Arc::new(Mutex::new(Vec::new())));
        let (options, record) = (LoadOptions::new().chunk_bytes(4096), Arc::clone(&seen));
        let watched = options.clone().on_progress(move |progress| {
            record.lock().unwrap().push((progress.done_bytes, progress.total_bytes));
            ControlFlow::Continue(())
        });
        let total =
            try_load(watched, &artifact).unwrap().report().gpu.clone().unwrap().upload.bytes;
        let seen = seen.lock().unwrap();
        assert!(seen.len() > 20 && seen.is_sorted());
        assert_eq!([seen[0], seen[seen.len() - 1]], [(0, total), (total, total)]);

        let before = report().uploaded_bytes;
        let cancelled = options.readers(1).on_progress(|progress| match progress.done_bytes {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        });
        assert!(matches!(try_load(cancelled, &artifact).unwrap_err().kind(), ErrorKind::Cancelled));
        assert!(report().uploaded_bytes - before <= 4096);
        report().assert_clean();
    });
}

#[test]
fn a_file_that_changes_during_the_load_is_an_error_and_afterwards_is_harmless() {
    inside("--kernels skip", || {
        for mode in MODES {
            let copy = copy_on_disk(EMBEDDED);
            let file = copy.reopen().unwrap();
            let options = LoadOptions::new().load_mode(mode).on_progress(move |_| {
                file.set_len(4096).unwrap();
                ControlFlow::Continue(())
            });
            let error = try_load(options, copy.path()).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::FileChanged), "{error}");
        }
        report().assert_clean();

        let copy = copy_on_disk(EMBEDDED);
        let mut model = load(copy.path());
        fs::write(&copy, "exported again").unwrap();
        logits(&mut model, &[1, 2], 0).unwrap();
        assert_every_byte_arrived(&model, &fixtures::path(EMBEDDED));
    });
}

#[test]
fn an_output_that_views_a_weight_is_complete_when_the_call_returns() {
    inside("", || {
        let artifact = fixtures::path("cuda/2.11-view.so");
        let (mut model, answers) = (load(&artifact), Answers::of(&artifact));
        let _outputs = model.run(&answers.calls()[0].inputs).unwrap();
        assert!(report().count("cuMemcpyDtoDAsync_v2") > 0, "the view was not copied");
        assert_eq!(report().queued, 0);
        assert_model_replays(&mut model, &artifact, &answers);
    });
}

#[test]
fn outputs_outlive_the_model_and_only_what_is_selected_comes_back() {
    inside("", || {
        let artifact = fixtures::path(ONLY_CUBLAS);
        let call = Answers::of(&artifact).calls().remove(0);
        let mut model = load(&artifact);
        let run = thread::scope(|scope| scope.spawn(|| model.run(&call.inputs)).join());
        let outputs: Vec<Tensor> = run.unwrap().unwrap();
        drop(model);
        let column = |tensor: &Tensor| tensor.select(1, 4).unwrap();
        let before = report().downloaded_bytes;
        assert_close(&column(&outputs[1]), &column(&call.outputs[1]), "a column");
        assert_eq!(report().downloaded_bytes - before, 19 * 4);
        drop(outputs);
        report().assert_clean();
    });
}

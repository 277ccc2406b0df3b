//! Budgets, offload and running out of memory.

use std::thread;

use aotload::{ErrorKind, LoadMode, LoadOptions};
use simgpu::harness::{inside, report};

use super::*;
use crate::against_torch::assert_model_replays;
use crate::answers::Answers;
use crate::command::{assert_refused, json, prompt_ids, succeed};
use crate::fixtures::{self, load, logits, try_load};

/// Room for this many KiB of weights, beside 4 MiB to work in.
pub fn offloading_beyond(kibibytes: u64) -> LoadOptions {
    let options = LoadOptions::new().check_inputs(false).offload(true);
    options.reserve(4 << 20).device_memory((4 << 20) + (kibibytes << 10))
}

#[test]
fn a_refusal_gives_the_numbers_and_the_way_out() {
    let refused = |options, flags: &str, phrases: &[&str]| {
        let simulator = Simulator::new(options);
        let flags = format!("--prompt-ids 1 {flags}");
        assert_refused(&mut generate(&simulator, &fixtures::path(EMBEDDED), &flags), phrases);
        simulator.report().assert_clean();
        assert_eq!(simulator.report().peak_allocated_bytes, 0);
    };
    // The context and cuBLAS take 432 MiB.
    let card = [
        "needs 197.5 KiB on cuda:0 and a reserve of 64.0 MiB to work in, and 64.1 MiB of its 496.1 MiB are free",
        "help: --offload keeps the remaining 97.5 KiB in host memory",
    ];
    refused("--memory 508004KiB", "", &card);
    refused(
        "",
        "--device-memory 1124KiB --reserve 1MiB",
        &["--device-memory allows 1.1 MiB", card[1]],
    );
    refused(
        "",
        "--device-memory 1MiB --offload",
        &["even with --offload, the reserve and 56.2 KiB"],
    );
}

#[test]
fn offloaded_weights_arrive_whole_and_buffers_stay_on_the_device() {
    inside("--kernels skip", || {
        let artifact = fixtures::path(EMBEDDED);
        for (mode, room) in [(LoadMode::Mmap, 57), (LoadMode::Read, 120), (LoadMode::Direct, 197)] {
            let options = offloading_beyond(room).load_mode(mode).chunk_bytes(8192);
            let mut model = try_load(options, &artifact).unwrap();
            assert_every_byte_arrived(&model, &artifact);
            logits(&mut model, &[1, 2], 0).unwrap();
            let gpu = model.report().gpu.as_ref().unwrap();
            // Four caches and the rotary table.
            assert!((57_600..=room << 10).contains(&gpu.resident_bytes), "{gpu:?}");
            assert_eq!(model.report().memory.device_bytes, gpu.resident_bytes);
            if room == 197 {
                assert_eq!(gpu.offloaded_bytes, 96 * 40 * 4, "only the embedding table moves");
            }
        }
        report().assert_clean();
    });
}

#[test]
fn an_offloaded_model_gives_the_very_results_of_a_resident_one() {
    inside("", || {
        let artifact = fixtures::path(ONLY_CUBLAS);
        let inputs = Answers::of(&artifact).calls().remove(0).inputs;
        let [resident, offloaded] = [1000, 0].map(|room| {
            let mut model = try_load(offloading_beyond(room), &artifact).unwrap();
            assert_eq!(model.report().gpu.as_ref().unwrap().resident_bytes == 0, room == 0);
            Vec::from_iter(model.run(&inputs).unwrap().iter().map(|it| it.to_bytes().unwrap()))
        });
        assert!(resident == offloaded);
    });
}

#[test]
fn the_report_shows_the_split() {
    let simulator = Simulator::new("");
    let flags =
        "--prompt-ids 1 --max-new-tokens 0 --device-memory 1220KiB --reserve 1MiB --offload";
    let command = || generate(&simulator, &fixtures::path(EMBEDDED), flags);
    let (_, text) = succeed(&mut command());
    assert!(
        text.contains("offloaded     15.0 KiB in pinned host memory, and 182.5 KiB on the GPU"),
        "{text}"
    );
    assert_eq!(json(&mut command())["load"]["gpu"]["offloaded_bytes"], 15_360);
}

#[test]
fn running_out_in_a_call_is_that_calls_error_and_the_model_stays_usable() {
    inside("--kernels skip", || {
        let options = LoadOptions::new().check_inputs(false).reserve(0).device_memory(600 << 10);
        let mut model = try_load(options, &fixtures::path(EMBEDDED)).unwrap();
        let error = logits(&mut model, &[1; 128], 0).unwrap_err();
        let &ErrorKind::OutOfMemory {
            asked_bytes, held_bytes, free_device_bytes: Some(free), ..
        } = error.kind()
        else {
            panic!("{error}");
        };
        assert!(held_bytes > 0 && asked_bytes > free, "{error}");
        assert!(error.to_string().contains("ran out of GPU memory, asking for"), "{error}");
        assert_eq!(model.working_memory().held_bytes, 0);
        logits(&mut model, &[1; 2], 0).unwrap();
        assert!(report().peak_allocated_bytes <= 600 << 10);
    });
}

#[test]
fn generation_halves_the_chunk_until_it_fits() {
    let flags = format!("{} --max-new-tokens 2 --reserve 0", prompt_ids(&[5; 150]));
    let simulator = Simulator::new("--kernels skip");
    let command = |budget| {
        generate(
            &simulator,
            &fixtures::path(EMBEDDED),
            &format!("{flags} --device-memory {budget}"),
        )
    };
    let (_, text) = succeed(&mut command("600KiB"));
    assert!(text.contains("; trying a prefill chunk of 64"), "{text}");
    simulator.report().assert_clean();

    let output = command("200KiB").output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text.contains("chunk of 1\nerror: ") && text.contains("help: leave more"), "{text}");
}

#[test]
fn a_kernel_that_does_not_fit_when_it_is_first_used_is_a_shortage() {
    // The first is short of room in a launch, and the second in cuBLAS.
    inside("--kernels skip --memory 480MiB --lazy 50MiB", || {
        let options = || LoadOptions::new().check_inputs(false).reserve(0);
        let launch = logits(&mut try_load(options(), &fixtures::path(EMBEDDED)).unwrap(), &[1], 0);
        let artifact = fixtures::path(ONLY_CUBLAS);
        let inputs = Answers::of(&artifact).calls().remove(0).inputs;
        let product = try_load(options(), &artifact).unwrap().run(&inputs);
        for error in [launch.unwrap_err(), product.unwrap_err()] {
            let ErrorKind::OutOfMemory { asked_bytes: 0, free_device_bytes: Some(free), .. } =
                *error.kind()
            else {
                panic!("{error}");
            };
            assert!((40 << 20..48 << 20).contains(&free), "{error}");
            assert!(error.to_string().contains("GPU memory in the driver or cuBLAS"), "{error}");
        }
        report().assert_clean();
    });
}

#[test]
fn generation_halves_the_chunk_after_a_shortage_in_a_launch_or_in_cublas() {
    let flags = format!("{} --max-new-tokens 2", prompt_ids(&[5; 150]));
    for call in ["cuLaunchKernel:3", "cuModuleGetFunction:2", "cublasGemmEx:3"] {
        let simulator = Simulator::new(&format!("--kernels skip --fail {call} --fault 2"));
        let (_, notes) = succeed(&mut generate(&simulator, &fixtures::path(EMBEDDED), &flags));
        assert!(notes.contains("; trying a prefill chunk of 64"), "{call}: {notes}");
        simulator.report().assert_clean();
    }
}

#[test]
fn a_prompt_of_ten_chunks_takes_no_more_working_memory_than_one() {
    let simulator = Simulator::new("--kernels skip");
    for artifact in [PACKAGE, EMBEDDED, fixtures::DYNAMIC, fixtures::DEMO].map(fixtures::path) {
        let [one, ten] = [15, 150].map(|len| {
            // Only a second chunk would be captured, for which cuBLAS gets a workspace.
            let flags = "--prefill-chunk 15 --max-new-tokens 1 --no-cuda-graphs";
            let flags = format!("{} {flags}", prompt_ids(&vec![5; len]));
            let run = &json(&mut generate(&simulator, &artifact, &flags))["run"];
            ["peak_working_bytes", "peak_device_bytes"].map(|field| run[field].as_u64().unwrap())
        });
        assert!(one[0] > 10_000);
        assert_eq!(one, ten, "{artifact:?}");
    }
}

#[test]
fn one_file_loads_and_runs_on_several_threads_and_both_devices_at_once() {
    inside("", || {
        let artifact = &fixtures::path(ONLY_CUBLAS);
        let kept = load(artifact);
        thread::scope(|scope| {
            for index in 0..4 {
                scope.spawn(move || {
                    for _ in 0..5 {
                        let options = LoadOptions::new().device(aotload::Device::Cuda(index % 2));
                        let mut model = try_load(options, artifact).unwrap();
                        assert_model_replays(&mut model, artifact, &Answers::of(artifact));
                    }
                });
            }
        });
        assert_every_byte_arrived(&kept, artifact);
        drop(kept);
        report().assert_clean();
    });
}

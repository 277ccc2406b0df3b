//! CUDA artifacts under libtorch. It computes with NVIDIA's own kernels, so here they only load.

use simgpu::harness::Simulator;

use super::*;
use crate::against_torch::exports;
use crate::command::{json, succeed};
use crate::libtorch::torch_environment;

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn the_weights_are_streamed_by_us_in_one_copy() {
    // With no compiler, none of our own kernels can be loaded.
    let (artifact, simulator) =
        (exports().join("cuda/llama.pt2"), Simulator::new("--compiler none"));
    let folders = fs::read_dir(torch_environment()).unwrap().flatten();
    let mut runtimes = folders.map(|folder| folder.path().join("lib64/libfake_cudart.so"));
    let flags = "--prompt-ids 1 --max-new-tokens 0 --backend libtorch --libtorch";
    let mut command = generate(&simulator, &artifact, flags);
    command.arg(torch_environment()).env("LD_PRELOAD", runtimes.find(|it| it.exists()).unwrap());
    // Under libtorch is the fake runtime, which then gives it no memory for a copy of its own.
    let report = json(command.env("FAKE_H100_IS_FULL", "1"));
    assert_eq!(report["backend"], "libtorch");
    // Nothing links to them, so NVRTC has its builtins only if they were opened beforehand.
    let (_, opened) = succeed(command.env("LD_DEBUG", "files"));
    assert!(opened.lines().any(|it| it.contains("calling init") && it.contains("nvrtc-builtins")));

    let constants = json(&mut command::inspect(&artifact, "--constants"))["constants"].take();
    let sizes = constants.as_array().unwrap().iter().map(|it| it["bytes"].as_u64().unwrap());
    let (weights, padding) = (sizes.clone().sum::<u64>() as usize, 256 * sizes.count());
    let seen = simulator.report();
    println!("{weights} bytes of weights, {} allocated", seen.peak_allocated_bytes);
    for bytes in [seen.uploaded_bytes, seen.peak_allocated_bytes] {
        assert!((weights..weights + padding).contains(&bytes), "{bytes} for {weights}");
    }
    seen.assert_clean();
}

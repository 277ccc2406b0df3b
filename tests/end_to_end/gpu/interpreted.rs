//! Genuine CUDA artifacts, with their kernels run by Triton's interpreter, beside eager PyTorch.

use std::path::PathBuf;

use aotload::{Backend, ErrorKind, LoadOptions};
use simgpu::harness::{inside, report};

use super::budgets::offloading_beyond;
use super::*;
use crate::against_torch::{assert_model_replays, exports};
use crate::answers::Answers;
use crate::command::{json, prompt_ids, succeed, tokens};
use crate::fixtures::{self, load, logits, try_load};

fn kernels_of(artifact: &Path) -> String {
    format!("--kernels {}", artifact.with_extension("kernels.json").display())
}

fn assert_matches_eager(artifact: PathBuf) {
    inside(&kernels_of(&artifact), || {
        assert_model_replays(&mut load(&artifact), &artifact, &Answers::of(&artifact));
        assert!(report().count("cublasGemmEx") > 20);
        report().assert_clean();
    });
}

fn assert_matches_eager_with_graphs(artifact: PathBuf) {
    inside(&kernels_of(&artifact), || {
        // Where a call repeats, its first one runs as it would without graphs.
        let options = LoadOptions::new().backend(Backend::Native).cuda_graphs(true);
        let mut model = try_load(options.check_inputs(false), &artifact).unwrap();
        assert_model_replays(&mut model, &artifact, &Answers::of(&artifact));
        assert_eq!(model.cuda_graphs().unwrap().refusal, None);
        drop(model);
        report().assert_clean();
    });
}

macro_rules! matching_eager {
    ($check:ident: $($name:ident: $artifact:expr;)*) => {$(
        #[test]
        #[ignore = "needs PyTorch: tests/torch/run"]
        fn $name() {
            $check($artifact);
        }
    )*};
}

matching_eager! {
    assert_matches_eager:
    the_fixture_of_torch_2_6: fixtures::path(STATIC);
    the_fixture_of_torch_2_11: fixtures::path(PACKAGE);
    the_fixture_of_torch_2_16: fixtures::path(EMBEDDED);
    a_fresh_static_library: exports().join("cuda/f32-static.so");
    fresh_products_in_every_type: exports().join("cuda/products.pt2");
}

matching_eager! {
    assert_matches_eager_with_graphs:
    the_fixture_of_torch_2_6_as_graphs: fixtures::path(STATIC);
    the_fixture_of_torch_2_11_as_graphs: fixtures::path(PACKAGE);
    the_fixture_of_torch_2_16_as_graphs: fixtures::path(EMBEDDED);
    a_default_llama: exports().join("cuda/llama.pt2");
    a_llama_with_int8_weights: exports().join("cuda/int8.pt2");
    a_llama_with_int4_weights: exports().join("cuda/int4.pt2");
    a_default_bert: exports().join("cuda/bert.pt2");
    a_default_resnet: exports().join("cuda/resnet.pt2");
    rare_forms_of_attention_convolution_and_quantized_matmuls: exports().join("cuda/operators.pt2");
    three_sequences_in_one_call_of_format_2: fixtures::path(PAGED);
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn a_small_size_is_tried_with_no_trace_and_a_buffer_is_never_shared() {
    let artifact = exports().join("cuda/rows.pt2");
    inside(&kernels_of(&artifact), || {
        let options = LoadOptions::new().weights(artifact.with_extension("weights.safetensors"));
        let mut models = [0, 1].map(|_| try_load(options.clone(), &artifact).unwrap());
        assert_eq!(models[1].report().gpu.as_ref().unwrap().shared_bytes, 64 * 4);
        let zeros = |rows| Tensor::zeros(aotload::DType::F32, &[rows, 64]).unwrap();
        for model in &mut models {
            let error = model.run(&[zeros(1), zeros(2)]).unwrap_err();
            assert!(error.to_string().contains("reaches outside"), "{error}");
            let inputs = [zeros(2), zeros(1)];
            for expected in [102.0, 203.0] {
                assert_eq!(model.run(&inputs).unwrap()[0].to_f32_vec().unwrap(), [expected; 64]);
            }
            assert_eq!(inputs[1].to_f32_vec().unwrap(), [2.0; 64]);
        }
        drop(models);
        report().assert_clean();
    });
}

/// With so many kernels, g++ spreads the paths of their cubins over instructions.
#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn the_cubins_beside_a_large_library_are_found() {
    let (package, folder) = (exports().join("cuda/operators.pt2"), tempfile::tempdir().unwrap());
    for (name, bytes) in fixtures::members_of(package.to_str().unwrap()) {
        let name =
            if name.ends_with(".so") { "model.so" } else { name.rsplit('/').next().unwrap() };
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    inside("--kernels skip", || {
        let inputs = Answers::of(&package).calls().swap_remove(0).inputs;
        load(&folder.path().join("model.so")).run(&inputs).unwrap();
        assert!(report().count("cuModuleLoadData") > 15);
    });
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn the_command_gives_eagers_greedy_tokens() {
    assert_greedy_tokens(fixtures::path(EMBEDDED));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn the_stored_package_of_format_2_gives_transformers_tokens() {
    let artifact = fixtures::path(PAGED);
    inside(&kernels_of(&artifact), || paged::assert_transformers_tokens(&artifact));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn so_does_a_fresh_one_with_float_weights_a_window_and_soft_caps() {
    let artifact = exports().join("cuda/floats.pt2");
    inside(&kernels_of(&artifact), || paged::assert_transformers_tokens(&artifact));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn so_does_a_fresh_one_with_quantized_experts() {
    let artifact = exports().join("cuda/experts.pt2");
    inside(&kernels_of(&artifact), || paged::assert_transformers_tokens(&artifact));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn so_does_one_whose_layers_have_a_state() {
    let artifact = exports().join("cuda/qwen3_5_text.pt2");
    inside(&kernels_of(&artifact), || paged::assert_transformers_tokens(&artifact));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn quantized_experts_give_the_same_logits_from_the_host_and_from_storage() {
    let artifact = &exports().join("cuda/experts.pt2");
    inside(&kernels_of(artifact), || {
        let models = [
            load(artifact),
            try_load(offloading_beyond(60), artifact).unwrap(),
            offload::from_storage(offloading_beyond(60), artifact, 0),
        ];
        assert!(models[1].report().gpu.as_ref().unwrap().offloaded_bytes > 0);
        let [resident, pinned, stored] =
            models.map(|mut it| crate::streaming::replayed(&mut it, artifact));
        assert!(resident == pinned && resident == stored);
    });
}

/// The interpreter has no tensor maps, so this checks the calls and not the result.
#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn an_export_gets_its_tensor_maps_and_one_that_reads_a_value_runs_without_a_graph() {
    let artifact = exports().join("cuda/tensor-maps.pt2");
    inside("--kernels skip", || {
        let mut model = try_load(LoadOptions::new().cuda_graphs(true), &artifact).unwrap();
        (0..3).for_each(|_| _ = model.run(&Answers::of(&artifact).calls()[0].inputs).unwrap());
        assert_eq!(report().count("cuTensorMapEncodeTiled"), 3 * 2);
        let graphs = model.cuda_graphs().unwrap();
        assert!(graphs.launches == 0 && graphs.refusal.unwrap().contains("item()"));
        drop(model);
        report().assert_clean();
    });
}

fn assert_greedy_tokens(artifact: PathBuf) {
    let (answers, simulator) = (Answers::of(&artifact), Simulator::new(&kernels_of(&artifact)));
    let (prompt, greedy) = (prompt_ids(&answers.tokens("prompt")), answers.tokens("greedy"));
    let flags = format!(
        "{prompt} --backend native --device cuda:1 --temperature 0 --max-new-tokens {}",
        greedy.len()
    );
    assert_eq!(tokens(&json(&mut generate(&simulator, &artifact, &flags))), greedy);
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn a_token_out_of_range_fails_the_kernels_own_assert() {
    let artifact = fixtures::path(PACKAGE);
    inside(&kernels_of(&artifact), || {
        let error = logits(&mut load(&artifact), &[9999], 0).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::GpuPoisoned(_)), "{error}");
        assert!(error.to_string().contains("device-side assert"), "{error}");
    });
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn offloading_changes_no_logit() {
    let artifact = fixtures::path(EMBEDDED);
    inside(&kernels_of(&artifact), || {
        let [resident, offloaded] = [1000, 57].map(|room| {
            let mut model = try_load(offloading_beyond(room), &artifact).unwrap();
            assert_eq!(model.report().gpu.as_ref().unwrap().offloaded_bytes > 0, room == 57);
            [logits(&mut model, &[3, 1, 4], 0).unwrap(), logits(&mut model, &[1], 3).unwrap()]
        });
        assert!(resident == offloaded && resident[1].iter().all(|logit| logit.is_finite()));
    });
}

/// In the static export, the artifact's own kernels multiply.
#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn weights_from_storage_change_no_logit() {
    let artifact = &fixtures::path(STATIC);
    inside(&kernels_of(artifact), || {
        let stored = offload::from_storage(offloading_beyond(57), artifact, 60 << 10);
        let [resident, stored] =
            [load(artifact), stored].map(|mut it| logits(&mut it, &[3], 0).unwrap());
        assert!(resident == stored && report().count("cuFuncGetParamInfo") > 0);
        report().assert_clean();
    });
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn halving_the_chunk_changes_no_token() {
    let artifact = fixtures::path(EMBEDDED);
    let flags =
        format!("{} --temperature 0 --max-new-tokens 3 --json", prompt_ids(&Vec::from_iter(1..40)));
    let [roomy, tight] = ["", "--reserve 0 --device-memory 280KiB"].map(|budget| {
        let simulator = Simulator::new(&kernels_of(&artifact));
        let (report, notes) =
            succeed(&mut generate(&simulator, &artifact, &format!("{flags} {budget}")));
        assert_eq!(notes.contains("trying a prefill chunk"), !budget.is_empty(), "{notes}");
        tokens(&serde_json::from_str(&report).unwrap())
    });
    assert_eq!(roomy, tight);
}

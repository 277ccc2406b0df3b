//! Our results beside those of torch's own runner on the same file.

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use aotload::{DType, ErrorKind, LoadOptions, Model, Tensor};
use zip::CompressionMethod;

use crate::answers::Answers;
use crate::command::{self, generate, prompt_ids};
use crate::fixtures::{self, *};

fn values(tensor: &Tensor) -> Vec<f64> {
    match tensor.dtype() {
        DType::F64 => tensor.to_vec().unwrap(),
        _ => tensor.to_f32_vec().unwrap().into_iter().map(f64::from).collect(),
    }
}

/// The distance from 1 to the next number of the type.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => 2f64.powi(-10),
        DType::Bf16 => 2f64.powi(-7),
        other => panic!("{other} is no float"),
    }
}

/// The largest difference, in epsilons of the largest of torch's values.
fn deviation(ours: &Tensor, torchs: &Tensor) -> f64 {
    assert_eq!((ours.dtype(), ours.shape()), (torchs.dtype(), torchs.shape()));
    let (found, expected) = (values(ours), values(torchs));
    let largest = |values: Vec<f64>| {
        values.into_iter().map(f64::abs).chain([f64::MIN_POSITIVE]).max_by(f64::total_cmp).unwrap()
    };
    let differences = found.iter().zip(&expected).map(|(a, b)| a - b).collect();
    if found == expected {
        return 0.0;
    }
    largest(differences) / largest(expected) / epsilon(ours.dtype())
}

/// Sums in another order differ by some `f32` roundings. In a narrower type that is one rounding
/// for each operator, and a model chains a few.
pub fn assert_close(ours: &Tensor, torchs: &Tensor, what: &str) {
    if !matches!(ours.dtype(), DType::F64 | DType::F32 | DType::F16 | DType::Bf16) {
        let [ours, torchs] =
            [ours, torchs].map(|it| (it.dtype(), it.shape(), it.to_bytes().unwrap()));
        return assert_eq!(ours, torchs, "{what}");
    }
    let allowed = if ours.dtype().size() == 2 { 3.0 } else { 12.0 };
    let deviation = deviation(ours, torchs);
    assert!(deviation <= allowed, "{what} is {deviation} epsilons from torch's");
}

pub fn assert_replays(artifact: &Path, answers: &Answers, threads: usize) {
    let options = LoadOptions::new().check_inputs(false).threads(threads);
    assert_model_replays(&mut try_load(options, artifact).unwrap(), artifact, answers);
}

pub fn assert_model_replays(model: &mut Model, artifact: &Path, answers: &Answers) {
    for (step, call) in answers.calls().iter().enumerate() {
        let outputs = model.run(&call.inputs).unwrap();
        assert_eq!(outputs.len(), call.outputs.len());
        for (index, (ours, torchs)) in outputs.iter().zip(&call.outputs).enumerate() {
            assert_close(ours, torchs, &format!("output {index} of call {step} of {artifact:?}"));
        }
    }
}

fn assert_same_greedy_tokens(artifact: &Path) {
    let answers = Answers::of(artifact);
    let (prompt, greedy) = (prompt_ids(&answers.tokens("prompt")), answers.tokens("greedy"));
    let flags = format!("{prompt} --temperature 0 --max-new-tokens {}", greedy.len());
    assert_eq!(
        command::tokens(&command::json(&mut generate(artifact, &flags))),
        greedy,
        "{artifact:?}"
    );
}

#[test]
fn every_language_model_gives_torchs_logits_on_any_number_of_threads() {
    for artifact in LANGUAGE_MODELS.map(fixtures::path) {
        for threads in [1, 2, 5] {
            assert_replays(&artifact, &Answers::of(&artifact), threads);
        }
    }
}

#[test]
fn f32_models_give_torchs_greedy_tokens() {
    for artifact in [STATIC, DYNAMIC, BIASED] {
        assert_same_greedy_tokens(&fixtures::path(artifact));
    }
}

#[test]
fn every_operator_gives_torchs_result() {
    for name in ["operators", "convolutions", "orders", "indexing", "quantized", "scalars"] {
        let artifact = fixtures::path(&format!("artifacts/2.11-{name}.so"));
        assert_replays(&artifact, &Answers::of(&artifact), 2);
    }
}

#[test]
fn wide_types_rarer_operators_and_a_seed_give_torchs_results() {
    let artifact = fixtures::path("artifacts/2.11-types.so");
    let options = LoadOptions::new().backend(aotload::Backend::Native);
    let mut seeded = try_load(options.clone().seed(7), &artifact).unwrap();
    assert_model_replays(&mut seeded, &artifact, &Answers::of(&artifact));

    let inputs = Answers::of(&artifact).calls().remove(0).inputs;
    let draw =
        || try_load(options.clone(), &artifact).unwrap().run(&inputs).unwrap().pop().unwrap();
    assert_ne!(values(&draw()), values(&draw()));
}

#[test]
fn an_operator_refuses_an_index_out_of_range_and_the_model_goes_on() {
    let artifact = fixtures::path("artifacts/2.11-indexing.so");
    let (mut model, answers) = (load(&artifact), Answers::of(&artifact));
    for wrong in [6, -7, i64::MIN] {
        let mut inputs = answers.calls().remove(0).inputs;
        inputs[1] = Tensor::from_slice(&[9, 5], &[wrong; 45]).unwrap();
        let error = model.run(&inputs).unwrap_err().to_string();
        assert!(
            error.contains("out of bounds") || wrong < 0 && error.contains("negative"),
            "{error}"
        );
    }
    assert_model_replays(&mut model, &artifact, &answers);
}

#[test]
fn every_elementwise_function_is_within_a_few_ulps_of_torchs() {
    let artifact = fixtures::path(OPERATORS);
    let call = Answers::of(&artifact).calls().remove(0);
    let outputs = load(&artifact).run(&call.inputs).unwrap();
    for (ours, torchs) in outputs[1..3].iter().zip(&call.outputs[1..3]) {
        for (index, (found, expected)) in values(ours).into_iter().zip(values(torchs)).enumerate() {
            let allowed = 4.0 * epsilon(ours.dtype()) * expected.abs().max(1e-30);
            let function = index / ours.shape()[1];
            assert!(
                (found - expected).abs() <= allowed,
                "function {function}: {found} is not {expected}"
            );
        }
    }
}

#[test]
fn weights_are_right_at_every_misalignment() {
    let (library, answers) = (library_of(DYNAMIC), Answers::of(&fixtures::path(DYNAMIC)));
    let mut misaligned = 0;
    for shift in 1..=8 {
        let name = format!("data/aotinductor/model/{}.so", "m".repeat(shift));
        let package = scratch("shifted.pt2", zip(&[(&name, &library)], CompressionMethod::Stored));
        assert_replays(&package.path, &answers, 2);
        misaligned += usize::from(load(&package.path).report().misaligned_weight_bytes > 0);
    }
    assert_eq!(misaligned, 6);
}

/// The folder that `tests/torch/run` has exported into.
pub fn exports() -> PathBuf {
    env::var_os("AOTLOAD_EXPORTS").expect("tests/torch/run sets AOTLOAD_EXPORTS").into()
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn fresh_exports_give_torchs_results() {
    let files = fs::read_dir(exports().join("small")).unwrap().map(|entry| entry.unwrap().path());
    let artifacts: Vec<PathBuf> =
        files.filter(|path| path.extension().unwrap() != "safetensors").collect();
    assert!(!artifacts.is_empty());
    for artifact in artifacts {
        assert_replays(&artifact, &Answers::of(&artifact), 2);
        if artifact.file_name().unwrap().to_string_lossy().starts_with("f32") {
            assert_same_greedy_tokens(&artifact);
        }
    }
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn fresh_export_with_parallel_sums_is_right_on_more_threads_than_its_exporter_had() {
    let artifact = exports().join("wide.pt2");
    let bare = scratch("wide.so", library_of(artifact.to_str().unwrap()));
    for path in [&artifact, &bare.path] {
        assert_replays(
            path,
            &Answers::of(&artifact),
            30 + thread::available_parallelism().unwrap().get(),
        );
    }
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn fresh_export_without_weights_runs_only_with_them() {
    let artifact = exports().join("weightless.so");
    let error = try_load(LoadOptions::new(), &artifact).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::WeightsAbsent), "{error}");
    let options = LoadOptions::new().weights(artifact.with_extension("weights.safetensors"));
    let mut model = try_load(options, &artifact).unwrap();
    assert_model_replays(&mut model, &artifact, &Answers::of(&artifact));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn smol_picks_torchs_token_unless_its_top_two_are_within_rounding() {
    let artifact = exports().join("smol/model.so");
    let mut model = load(&artifact);
    let (mut steps, mut agreed, mut widest_gap, mut worst) = (0, 0, 0f64, 0f64);
    for call in Answers::of(&artifact).calls() {
        let output = model.run(&call.inputs).unwrap().remove(0);
        for position in 0..output.shape()[1] {
            let [ours, torchs] =
                [&output, &call.outputs[0]].map(|all| all.select(1, position).unwrap());
            worst = worst.max(deviation(&ours, &torchs));
            let (ours, torchs) = (values(&ours), values(&torchs));
            let [our_pick, torchs_pick] = [&ours, &torchs].map(|logits| {
                (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap()
            });
            let top = torchs[torchs_pick];
            let ulp = top.abs().log2().floor().exp2() * epsilon(DType::Bf16);
            widest_gap = widest_gap.max((top - torchs[our_pick]) / ulp);
            agreed += usize::from(our_pick == torchs_pick);
            steps += 1;
        }
    }
    println!(
        "{agreed} of {steps} steps agree; the others are within {widest_gap} ULPs in torch's logits"
    );
    println!("the largest deviation of any logit is {worst:.1} epsilons of the step's largest");
    assert!(steps > 100 && widest_gap <= 2.0);
    // Each of its 30 layers rounds to bf16 several times.
    assert!(worst <= 10.0);
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn smol_answers_a_question_and_stops() {
    // Without the system prompt the answer is long, and its length depends on the CPU's rounding.
    let prompt = "<|im_start|>system\nAnswer in one short sentence.<|im_end|>\n\
        <|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n";
    let mut question = generate(&exports().join("smol/model.so"), "--temperature 0");
    let report = command::json(question.args(["--prompt", prompt]));
    println!("{}", report["text"]);
    assert!(report["text"].as_str().unwrap().starts_with("The capital of France is Paris"));
    assert_eq!(report["stop_reason"], "eos");
}

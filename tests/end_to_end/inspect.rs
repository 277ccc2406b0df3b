//! `aotload inspect`

use std::path::Path;

use serde_json::{Value, json};
use simgpu::harness::Simulator;
use zip::CompressionMethod::Stored;

use crate::command::{self, assert_refused, inspect, succeed};
use crate::fixtures::{self, *};

fn facts(report: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| report[key].clone()).collect()
}

fn on_simulator(options: &str, artifact: &str, flags: &str) -> Value {
    let (simulator, plain) = (Simulator::new(options), inspect(&fixtures::path(artifact), flags));
    command::json(simulator.command(plain.get_program()).args(plain.get_args()))
}

#[test]
fn it_tells_the_packaging_the_version_and_the_layout() {
    for (artifact, expected) in [
        (CXX_ABI, json!(["so", "2.5", "linked", "libtorch", false, false])),
        (MISALIGNED, json!(["pt2", "2.6", "linked", "native", false, true])),
        (WEIGHTLESS, json!(["so", "2.6", "absent", "native", false, false])),
        (APPENDED, json!(["so", "2.8 to 2.9", "appended", "native", true, true])),
        (DYNAMIC, json!(["pt2", "2.10 to 2.12", "appended", "native", true, true])),
        ("artifacts/2.11-orders.so", json!(["so", "2.10 to 2.12", "linked", "native", true, true])),
        (BLOB, json!(["pt2", "2.16 or later", "blob", "native", true, true])),
    ] {
        let report = command::json(&mut inspect(&fixtures::path(artifact), ""));
        let keys = "packaging torch_versions weight_layout backend input_checks runs_here";
        assert_eq!(facts(&report, keys), expected, "{report}");
        assert_eq!(facts(&report, "device instruction_set"), json!(["cpu", "AVX2"]));
        assert_eq!(report["problems"] == json!([]), report["runs_here"] == true);
    }
}

#[test]
fn it_runs_none_of_the_code() {
    let broken = scratch("model.so", defused(read(BIASED)));
    let report = command::json(&mut inspect(&broken.path, ""));
    assert_eq!(report["weight_bytes"], load(&fixtures::path(BIASED)).report().weight_bytes);
    assert_refused(&mut inspect(&broken.path, "--constants"), &["crashed"]);
}

#[test]
fn it_lists_every_problem_with_its_way_out() {
    let mut library = read(CXX_ABI);
    replace(&mut library, "libgcc_s.so.1\0", "libnone0.so.1\0");
    let members =
        [("data/aotinductor/one/m.so", &library[..]), ("data/aotinductor/two/m.so", &library)];
    let package = scratch("model.pt2", zip(&members, Stored));
    let report = command::json(&mut inspect(&package.path, "--device cuda"));
    assert_eq!(facts(&report, "models model"), json!([["one", "two"], "one"]));
    assert_eq!(report["problems"].as_array().unwrap().len(), 4, "{report}");
    assert!(report["unsupported_imports"].to_string().contains("mm_out"));
    let (text, _) = succeed(&mut inspect(&package.path, ""));
    for phrase in
        ["runs here     no", "--model", "libnone0.so.1", "needs libtorch 2.5", "pip install"]
    {
        assert!(text.contains(phrase), "{phrase:?} is not in: {text}");
    }
    assert_refused(&mut inspect(Path::new("/absent.pt2"), ""), &["No such file"]);
}

#[test]
fn constants_come_with_the_inputs_the_context_and_the_plan() {
    let report = command::json(&mut inspect(&fixtures::path(DYNAMIC), "--constants"));
    assert_eq!(facts(&report["inputs"][0], "dtype shape"), json!(["int32", [[1, 1], [2, 160]]]));
    assert_eq!(report["context_length"], CONTEXT);
    let constants = report["constants"].as_array().unwrap();
    let cache = json!({"name": "layers.1.self_attn.cache.v_cache", "dtype": "float32", "shape": [1, 2, 160, 10], "bytes": 12_800});
    assert!(constants.contains(&cache));
    let total: u64 = constants.iter().map(|it| it["bytes"].as_u64().unwrap()).sum();
    assert_eq!(report["plan"]["mapped_bytes"], total);
}

#[test]
fn constants_need_neither_libtorch_nor_weights() {
    for artifact in [CXX_ABI, WEIGHTLESS, WEIGHTLESS_FOLDED] {
        let (text, _) = succeed(&mut inspect(&fixtures::path(artifact), "--constants"));
        let line = text.lines().find(|line| line.contains(" transposed ")).expect(&text);
        assert!(line.ends_with("0.4 KiB  float32 [9, 11]"), "{line}");
    }
}

#[test]
fn a_cuda_artifact_is_described_and_planned_with_or_without_a_gpu() {
    for artifact in ["cuda/2.6-f32-static.so", "cuda/2.11-bf16.pt2", "cuda/2.16-f32-embedded.so"] {
        let [with, without] =
            ["", "--driver none"].map(|it| on_simulator(it, artifact, "--constants --memory 1GiB"));
        assert_eq!(
            facts(&with, "device gpu_architectures runs_here"),
            json!(["cuda", ["sm_90"], true])
        );
        assert!(without["problems"][0].as_str().unwrap().contains("no working CUDA driver"));
        let keys = "gpu_architectures constants inputs context_length plan";
        assert_eq!(facts(&with, keys), facts(&without, keys));
        assert!(without["plan"]["resident_bytes"].as_u64().unwrap() > 50_000);
    }
    let tight = "--constants --device-memory 50KiB --reserve 0";
    let report = on_simulator("--driver none", "cuda/2.11-bf16.pt2", &format!("{tight} --offload"));
    assert!(report["plan"]["offloaded_bytes"].as_u64().unwrap() > 0);
    let report = on_simulator("", "cuda/2.11-bf16.pt2", tight);
    assert_eq!(facts(&report, "runs_here plan"), json!([false, null]));
    let report = on_simulator("--architecture 80", "cuda/2.11-bf16.pt2", "");
    assert!(report["problems"][0].as_str().unwrap().contains("built for sm_90"));
}

#[test]
fn verify_finds_zeroed_weights() {
    for name in [DEMO, EXPORTED, MISALIGNED] {
        crate::command::succeed(&mut inspect(&fixtures::path(name), "--verify"));
    }
    let mut bytes = read(DEMO);
    let middle = bytes.len() / 2;
    let weights = &mut bytes[middle..middle + 50_000];
    assert!(weights.iter().any(|&byte| byte != 0));
    weights.fill(0);
    let damaged = scratch("model.pt2", bytes);
    assert_eq!(crate::command::json(&mut inspect(&damaged.path, ""))["runs_here"], true);
    crate::command::assert_refused(&mut inspect(&damaged.path, "--verify"), &[".so", "checksum"]);
    crate::command::assert_refused(
        &mut inspect(&fixtures::path(STATIC), "--verify"),
        &["has no checksums"],
    );
}

//! The Open Inference Protocol. `tests/serving` has Triton's and KServe's own clients.

use std::io::Read;
use std::{fs, thread, time};

use aotload::{DType, Tensor};
use serde_json::{Value, json};
use simgpu::harness::Simulator;

use super::harness::*;
use super::tensors::*;
use crate::answers::Answers;
use crate::command::{aotload, assert_refused};
use crate::fixtures::{self, *};

const INFER: &str = "POST /v2/models/net/infer";
const INDEXING: &str = "artifacts/2.11-indexing.so";

fn net(fixture: &str, flags: &str) -> Server {
    Server::of(&fixtures::path(fixture), &format!("--served-model-name net {flags}"))
}

fn rows(count: usize) -> [Tensor; 1] {
    [Tensor::zeros(DType::F32, &[count, 128]).unwrap()]
}

#[test]
fn json_and_bytes_give_torchs_answer() {
    let (server, call) = (net(QUANTIZED, ""), recorded(QUANTIZED));
    let binary = server.infer("net", &call.inputs).unwrap();
    assert_answers(&binary, &call);
    let (values, shape) = (call.inputs[0].to_f32_vec().unwrap(), call.inputs[0].shape());
    for data in [json!(values), json!(Vec::from_iter(values.chunks(128)))] {
        let input = json!({"name": "INPUT__0", "datatype": "FP32", "shape": shape, "data": data});
        let body = json!({"id": "a\"b", "inputs": [input], "outputs": [{"name": "OUTPUT__2"}]});
        // As Notepad saves it.
        let saved = format!("\u{feff}{body:#}\n").replace('\n', "\r\n");
        let answer: Value =
            serde_json::from_str(&response(server.send(INFER, "", &saved)).1).unwrap();
        assert_eq!(
            (&answer["id"], &answer["model_name"]),
            (&body["id"], &json!("net")),
            "{answer}"
        );
        let found: Vec<f32> = serde_json::from_value(answer["outputs"][0]["data"].clone()).unwrap();
        assert_eq!(found, binary[2].to_f32_vec().unwrap());
    }
}

#[test]
fn a_wrong_request_is_a_400_that_says_what_is_wrong() {
    let server = net(QUANTIZED, "");
    let good =
        json!({"name": "INPUT__0", "datatype": "FP32", "shape": [2, 128], "data": vec![0; 256]});
    let changed = |changes: Value| {
        let mut input = good.clone();
        input.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        json!({"inputs": [input]})
    };
    for (body, phrase) in [
        (json!([]), "not an inference request"),
        (json!({"inputs": []}), "INPUT__0 is missing"),
        (json!({"inputs": [good, good]}), "given twice"),
        (json!({"inputs": [good], "outputs": [{"name": "logits"}]}), "no output called logits"),
        (json!({"inputs": [good], "parameters": {"sequence_id": 1}}), "sequence_id"),
        (changed(json!({"name": "x"})), "the inputs are INPUT__0"),
        (changed(json!({"datatype": "INT64"})), "takes float32"),
        (changed(json!({"datatype": "BYTES"})), "must be one of"),
        (changed(json!({"shape": [256]})), "not float32 [256]"),
        (changed(json!({"shape": [4, 64]})), "not float32 [4, 64]"),
        (changed(json!({"shape": [1, 128]})), "must list 128 values"),
        (changed(json!({"shape": [-1, 128]})), "shape"),
        (changed(json!({"shape": [1u64 << 40, 128]})), "fewer than"),
        (changed(json!({"shape": [1u64 << 62, 1u64 << 62]})), "too large"),
        (changed(json!({"data": vec!["0"; 256]})), "no value of FP32"),
        (changed(json!({"data": null, "parameters": {"binary_data_size": 1024}})), "only 0 more"),
        (changed(json!({"data": null, "parameters": {"binary_data_size": 3}})), "has 1024 bytes"),
    ] {
        let (status, answer) = server.post(INFER, &body);
        assert!(
            status == 400 && answer["error"].as_str().unwrap().contains(phrase),
            "{phrase}: {answer}"
        );
    }
    assert_eq!(
        server.post("POST /v2/models/net/versions/2/infer", &json!({"inputs": [good]})).0,
        404
    );
    assert!(server.complete("net").1.contains("/v2/models/net/infer"));
    server.assert_replays("net", QUANTIZED);
}

#[test]
fn an_index_out_of_range_is_a_400_and_the_model_goes_on() {
    let (server, mut inputs) = (net(INDEXING, ""), recorded(INDEXING).inputs);
    inputs[1] = Tensor::from_slice(&[9, 5], &[6i64; 45]).unwrap();
    let (status, message) = server.infer("net", &inputs).unwrap_err();
    assert!(status == 400 && message.contains("out of bounds"), "{message}");
    server.assert_replays("net", INDEXING);
}

#[test]
fn an_artifact_that_a_client_could_crash_is_served_only_on_trust() {
    let mut command = aotload("serve", &fixtures::path(WEIGHTLESS), "--port 0");
    assert_refused(&mut command, &["cannot check its inputs", "--trust-inputs"]);
    let (status, message) = net(STRIDED, "").infer("net", &recorded(STRIDED).inputs).unwrap_err();
    assert!(status == 400 && message.contains("--trust-inputs"), "{message}");
}

#[test]
fn the_trial_call_for_the_metadata_leaves_no_trace_in_a_models_buffers() {
    let server = net(BLOB, "--stateful");
    let metadata: Value = serde_json::from_str(&server.get("/v2/models/net").1).unwrap();
    assert_eq!(
        metadata["inputs"],
        json!([{"name": "INPUT__0", "datatype": "FP32", "shape": [3, 16]}])
    );
    assert_eq!(
        metadata["outputs"],
        json!([{"name": "OUTPUT__0", "datatype": "FP32", "shape": [3, 9]}])
    );
    for call in Answers::of(&fixtures::path(BLOB)).calls() {
        assert_answers(&server.infer("net", &call.inputs).unwrap(), &call);
    }
}

#[test]
fn a_triton_repository_serves_each_models_latest_version() {
    let folder = folder_of(&[
        ("a/2/model.so", CONVOLUTIONS),
        ("a/10/model.so", QUANTIZED),
        ("b/1/my net.so", CONVOLUTIONS),
        ("b/2/my net.so", QUANTIZED),
    ]);
    let config =
        "default_model_filename: \"my net.so\"\r\nversion_policy { specific { versions: [1] } }";
    // As PowerShell writes it.
    let utf16 = Vec::from_iter(
        [0xfeff].into_iter().chain(config.encode_utf16()).flat_map(u16::to_le_bytes),
    );
    fs::write(folder.path().join("b/config.pbtxt"), utf16).unwrap();
    let server = Server::of(folder.path(), "");
    server.assert_replays("a/versions/10", QUANTIZED);
    server.assert_replays("b", CONVOLUTIONS);
    put(&folder.path().join("a/11/model.so"), CONVOLUTIONS);
    server.assert_replays("a", CONVOLUTIONS);

    let ask = |route: &str, body| {
        response(server.send(&format!("POST /v2/repository/{route}"), "", body))
    };
    assert_eq!(ask("models/b/unload", "").0, 200);
    let ready: Value = serde_json::from_str(&ask("index", r#"{"ready": true}"#).1).unwrap();
    assert_eq!(ready, json!([{"name": "a", "version": "11", "state": "READY", "reason": ""}]));
    assert_eq!((server.loaded(), ask("models/b/load", "{}").0), (vec!["a".into()], 200));
    assert_eq!(server.loaded(), ["a", "b"]);
    assert_eq!(ask("models/a%2F2%2Fmodel.so/load", "").0, 404);
    assert_eq!(ask("models/b/load", r#"{"parameters": {"file:1/model.so": ""}}"#).0, 400);
}

#[test]
fn tensors_have_a_body_limit_of_their_own() {
    let server = net(QUANTIZED, "--max-body-size 1KiB --max-tensor-body-size 1MiB");
    assert!(server.infer("net", &rows(1000)).is_ok());
    assert_eq!(server.infer("net", &rows(3000)).unwrap_err().0, 413);
    let announced =
        server.send_bytes(format!("{INFER} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", 1u64 << 50));
    assert_eq!(response(announced).0, 413);
}

#[test]
fn a_call_that_outgrows_its_working_memory_gets_more_while_the_budget_has_it() {
    let folder = folder_of(&[("a.so", QUANTIZED), ("b.so", QUANTIZED), ("c.so", QUANTIZED)]);
    let flags = "--reserve 64KiB --threads 1 --max-tensor-body-size 1MiB --max-body-size 1KiB";
    let memory = memory_for(8 << 20, folder.path(), flags);
    let server = Server::of(folder.path(), &format!("{flags} --memory {memory}"));
    assert_eq!(server.infer("a", &rows(1000)).unwrap()[0].shape(), [1000, 37]);
    assert!(server.metric(r#"model_loads_total{model="a",outcome="loaded"}"#) > 1.0);
    assert!(server.kernel_count("VmHWM") <= memory);
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody_and_is_dropped() {
    let (server, bodies) =
        (net(QUANTIZED, "--read-timeout 2"), r#"allotted_bytes{place="bodies"}"#);
    // The answer has 25 MB, which is more than sockets hold.
    let mut idle = server.send_tensors("net", &rows(20_000));
    server.await_metric(r#"model_request_seconds_count{model="net"}"#, 1.0);
    server.assert_replays("net", QUANTIZED);
    while server.metric(bodies) > 0.0 {
        thread::sleep(time::Duration::from_millis(50));
    }
    let mut received = Vec::new();
    drop(idle.read_to_end(&mut received));
    assert!(received.starts_with(b"HTTP/1.0 200") && received.len() < 20_000_000);
}

#[test]
fn a_poisoned_gpu_fails_the_probes_and_leaves_the_cpus_models_alone() {
    let folder = folder_of(&[("gpu.so", "cuda/2.16-f32-embedded.so"), ("cpu.so", QUANTIZED)]);
    let simulator = Simulator::new("--kernels skip --assert-at 300");
    let server = Server::on(&simulator, folder.path(), "");
    assert!((0..100).any(|_| server.complete("gpu").0 == 503));
    assert_eq!(["/health", "/v2/health/live"].map(|path| server.get(path).0), [503; 2]);
    server.assert_replays("cpu", QUANTIZED);
}

//! Several models: their names, their budget, and files that change.

use std::fs::{self, File};
use std::time::SystemTime;

use serde_json::{Value, json};
use simgpu::harness::Simulator;

use super::harness::*;
use super::tensors::*;
use crate::command::{aotload, assert_refused};
use crate::fixtures::{self, *};

/// What a server of that file alone answers.
pub fn alone(fixture: &str) -> String {
    let folder = folder_of(&[("model.pt2", fixture)]);
    let (status, text) = Server::of(&folder.path().join("model.pt2"), "").complete("");
    assert_eq!(status, 200, "{text}");
    text
}

#[test]
fn models_load_when_they_are_asked_for_by_name() {
    let folder =
        folder_of(&[("b.pt2", PAGED), ("c.so", BIASED), ("d.so", QUANTIZED), (".e.so", BIASED)]);
    let server = Server::start(aotload("serve", &fixtures::path(DEMO), "").arg(folder.path()));
    let listed: Value = serde_json::from_str(&server.get("/v1/models").1).unwrap();
    let names = Vec::from_iter(listed["data"].as_array().unwrap().iter().map(|it| &it["id"]));
    assert_eq!(
        (names, server.loaded().len()),
        (vec![&json!("stories"), &json!("b"), &json!("c")], 0)
    );

    assert_eq!(server.complete("c"), (200, alone(BIASED)));
    assert_eq!(server.complete("random-qwen3"), (200, alone(PAGED)));
    assert_eq!(server.loaded(), ["b", "c"]);
    let unknown = "there is no model called e; the models are stories, b, c, d";
    assert_eq!(server.complete("e"), (404, unknown.into()));
    assert_eq!(server.complete(fixtures::path(DEMO).to_str().unwrap()).0, 404);
    assert_eq!(server.post(TEXT, &json!({"prompt": [1]})).1["error"]["param"], "model");
}

#[test]
fn a_command_line_that_cannot_work_is_refused_at_the_start() {
    let folder = folder_of(&[
        ("a.so", BIASED),
        ("a.pt2", PAGED),
        ("two/a.so", BIASED),
        ("two/b.so", BIASED),
        ("none/a.txt", BIASED),
    ]);
    for (within, flags, phrase) in [
        ("", "", "second model that is called a"),
        ("none", "", "holds no .pt2 or .so file"),
        ("two", "--memory 1MiB", "the server itself needs"),
        ("two", "--served-model-name c", "is for one model"),
        ("a.so", "--memory 200MiB --reserve 1GiB", "a needs 1.0 GiB"),
    ] {
        let mut command = aotload("serve", &folder.path().join(within), flags);
        assert_refused(command.args(["--port", "0"]), &[phrase]);
    }
}

#[test]
fn the_least_recently_used_idle_model_makes_room_and_the_metrics_tell() {
    let folder = folder_of(&[("a.so", BIASED), ("b.so", BIASED), ("c.so", BIASED)]);
    let memory = memory_for(50 << 20, folder.path(), SMALL);
    let server = Server::of(folder.path(), &format!("{SMALL} --memory {memory}"));
    ["a", "b", "a", "c"].iter().for_each(|name| assert_eq!(server.complete(name).0, 200));
    assert_eq!(server.loaded(), ["a", "c"]);
    for (metric, value) in [
        (r#"model_evictions_total{model="b",reason="memory"}"#, 1.0),
        (r#"model_loads_total{model="a",outcome="loaded"}"#, 1.0),
        (r#"model_cache_total{model="a",result="hit"}"#, 1.0),
        (r#"model_cache_total{model="a",result="miss"}"#, 1.0),
        (r#"model_tokens_total{model="a",kind="generated"}"#, 12.0),
        (r#"model_first_token_seconds_count{model="a"}"#, 2.0),
        (r#"model_request_seconds_bucket{model="c",le="120"}"#, 1.0),
        (r#"tokens_total{kind="generated"}"#, 24.0),
    ] {
        assert_eq!(server.metric(metric), value, "{metric}");
    }
}

#[test]
fn an_idle_model_is_unloaded_and_comes_back() {
    let server = Server::of(&fixtures::path(DEMO), "--idle-timeout 1");
    let answer = server.complete("");
    server.await_metric(r#"allotted_bytes{place="host"}"#, 0.0);
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.process.id())).unwrap();
    assert!(!maps.contains("stories.pt2") && server.get("/health").0 == 200);
    assert_eq!(server.complete(""), answer);
}

#[test]
fn a_model_that_cannot_be_served_fails_only_its_own_requests() {
    let folder =
        folder_of(&[("good.so", BIASED), ("large.pt2", PAGED), ("gpu.pt2", "cuda/2.11-bf16.pt2")]);
    fs::write(folder.path().join("cut.pt2"), &read(DEMO)[..9999]).unwrap();
    let server = Server::on(
        &Simulator::new("--driver none"),
        folder.path(),
        "--memory 1GiB --kv-memory 2GiB",
    );
    for (name, phrase) in [("cut", "cut.pt2"), ("large", "large needs 2.1 GiB"), ("gpu", "driver")]
    {
        let (status, message) = server.complete(name);
        assert!(status == 503 && message.contains(phrase), "{message}");
        assert_eq!(server.get(&format!("/v2/models/{name}/ready")).0, 503);
    }
    assert_eq!((server.complete("good").0, server.get("/health").0), (200, 200));
}

#[test]
fn a_file_that_is_renamed_over_serves_new_requests_while_the_old_ones_finish() {
    let folder = folder_of(&[("a.pt2", EXPORTED)]);
    let (path, new) = (folder.path().join("a.pt2"), alone(BIASED));
    let server = Server::of(&path, "");
    let old = Vec::from_iter((0..2).map(|_| server.occupy(true)));
    server.await_metric(r#"model_cache_total{model="random-qwen3",result="hit"}"#, 2.0);
    put(&path, BIASED);
    assert_eq!(server.complete(""), (200, new));
    assert_eq!(server.loaded().len(), 2);
    // Only the old model's context has room for so many tokens.
    assert!(old.into_iter().all(|it| response(it).1.matches("data: {").count() > 256));
    server.await_metric(r#"model_loaded{model="random-qwen3"}"#, 1.0);
}

#[test]
fn a_file_that_is_overwritten_or_touched_is_loaded_again_and_a_deleted_one_goes_on() {
    let folder = folder_of(&[("a.so", BIASED), ("b.so", QUANTIZED)]);
    let (server, path) = (Server::of(folder.path(), ""), folder.path().join("a.so"));
    assert_eq!(server.complete("a"), (200, alone(BIASED)));
    fs::write(&path, read(APPENDED)).unwrap();
    let expected = (200, alone(APPENDED));
    assert_eq!(server.complete("a"), expected);
    File::open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(server.complete("a"), expected);
    fs::remove_file(&path).unwrap();
    assert_eq!(server.complete("a"), expected);
    assert_eq!(server.metric(r#"model_loads_total{model="a",outcome="loaded"}"#), 3.0);

    server.assert_replays("b", QUANTIZED);
    fs::write(folder.path().join("b.so"), read(CONVOLUTIONS)).unwrap();
    server.assert_replays("b", CONVOLUTIONS);
}

#[test]
fn with_no_budget_models_take_turns_on_a_gpu_that_holds_one() {
    let folder = folder_of(&[("a.so", ONLY_CUBLAS), ("b.so", ONLY_CUBLAS)]);
    // The context takes 400 MiB, and each model's cuBLAS 32.
    let simulator = Simulator::new("--memory 510MiB");
    let server = Server::on(&simulator, folder.path(), "");
    for name in ["a", "b", "a"] {
        server.assert_replays(name, ONLY_CUBLAS);
        assert_eq!(server.loaded(), [name]);
    }
    server.stop();
    simulator.report().assert_clean();
}

#[test]
fn kv_pages_and_graphs_count_against_the_gpus_budget() {
    let folder =
        folder_of(&["a.pt2", "b.pt2", "c.pt2"].map(|name| (name, "cuda/2.16-format-2.pt2")));
    put_tokenizer(folder.path(), 200);
    let (simulator, budget) = (Simulator::new("--kernels skip"), 400 << 20);
    let flags = format!("--kv-memory 4MiB --device-memory {budget}");
    let server = Server::on(&simulator, folder.path(), &flags);
    ["a", "b", "c", "a"].iter().for_each(|name| assert_eq!(server.complete(name).0, 200));
    assert_eq!(server.loaded(), ["a", "c"]);
    server.stop();
    let report = simulator.report();
    assert!((72 << 20..=budget).contains(&report.peak_allocated_bytes), "{report:?}");
    assert!(report.count("cuGraphLaunch") > 0, "{report:?}");
    report.assert_clean();
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn a_model_that_the_budget_cannot_hold_is_streamed_after_the_idle_ones_have_left() {
    let folder = folder_of(&[("small.pt2", PAGED)]);
    put_tokenizer(folder.path(), 2048);
    std::os::unix::fs::symlink(
        crate::against_torch::exports().join("experts.pt2"),
        folder.path().join("large.pt2"),
    )
    .unwrap();
    let expected = Server::of(folder.path(), SMALL).complete("large");
    let memory = memory_for(150 << 20, folder.path(), SMALL);
    let server = Server::of(folder.path(), &format!("{SMALL} --memory {memory}"));
    assert_eq!((server.complete("small").0, expected.0), (200, 200));
    assert_eq!((server.complete("large"), server.loaded()), (expected, vec!["large".into()]));
    assert!(server.kernel_count("VmHWM") <= memory);
}

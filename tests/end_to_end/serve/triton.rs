//! What a `config.pbtxt` decides. `tests/serving` has Triton's own client.

use std::{fs, thread};

use aotload::{DType, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::harness::*;
use super::tensors::*;

/// It takes `[rows, 128]`, and its first output is `[rows, 37]`.
fn repository(configs: &[(&str, String)]) -> TempDir {
    let folder = folder_of(&[]);
    for (name, config) in configs {
        put(&folder.path().join(name).join("1/model.so"), QUANTIZED);
        fs::write(folder.path().join(name).join("config.pbtxt"), config).unwrap();
    }
    folder
}

fn config(input: &str, output: &str, more: &str) -> String {
    format!("input {{ {input} }}\noutput {{ {output} }}\n{more}")
}

const INPUT: &str = r#"name: "ARGS[0]" data_type: TYPE_FP32 dims: 128"#;
const OUTPUT: &str = r#"name: "RESULT[0]" data_type: TYPE_FP32 dims: 37"#;
const BATCH: &str = "max_batch_size: 8";

fn get(server: &Server, path: &str) -> Value {
    serde_json::from_str(&server.get(&format!("/v2/models/{path}")).1).unwrap()
}

fn rows(count: usize, seed: usize) -> [Tensor; 1] {
    let values = Vec::from_iter((0..count * 128).map(|at| ((at * 7 + seed) as f32).sin()));
    [Tensor::from_slice(&[count, 128], &values).unwrap()]
}

#[test]
fn clients_see_the_names_and_shapes_of_the_configuration() {
    let input = r#"name: "pixels" data_type: TYPE_FP32 dims: [2, 64] reshape { shape: [128] }"#;
    let output = r#"name: "RESULT[0]" data_type: TYPE_FP32 dims: [1, 37] reshape { shape: [37] }"#;
    let folder = repository(&[("a", config(input, output, BATCH)), ("plain", String::new())]);
    let server = Server::of(folder.path(), "");
    let (metadata, shown) = (get(&server, "a"), get(&server, "a/config"));
    assert_eq!(
        metadata["inputs"],
        json!([{"name": "pixels", "datatype": "FP32", "shape": [-1, 2, 64]}])
    );
    assert_eq!(
        metadata["outputs"],
        json!([{"name": "RESULT[0]", "datatype": "FP32", "shape": [-1, 1, 37]}])
    );
    assert_eq!(
        (&shown["max_batch_size"], &shown["input"][0]["dims"]),
        (&json!(8), &json!([2, 64]))
    );
    assert_eq!(get(&server, "plain/config")["input"][0]["dims"], json!([-1, 128]));

    let ask = |shape: [usize; 3]| {
        let data = rows(shape[0], 0)[0].to_f32_vec().unwrap();
        let input = json!({"name": "pixels", "datatype": "FP32", "shape": shape, "data": data});
        server.post("POST /v2/models/a/infer", &json!({"inputs": [input]})).1
    };
    let [output] = &ask([3, 2, 64])["outputs"].as_array().unwrap().clone()[..] else { panic!() };
    assert_eq!((&output["name"], &output["shape"]), (&json!("RESULT[0]"), &json!([3, 1, 37])));
    let found: Vec<f32> = serde_json::from_value(output["data"].clone()).unwrap();
    assert_eq!(found, server.infer("plain", &rows(3, 0)).unwrap()[0].to_f32_vec().unwrap());
    assert!(ask([3, 4, 32])["error"].as_str().unwrap().contains("takes float32 [-1, 2, 64]"));
    assert!(ask([9, 2, 64])["error"].as_str().unwrap().contains("max_batch_size of 8"));
    let stats = &get(&server, "a/stats")["model_stats"][0];
    assert_eq!([&stats["inference_count"], &stats["inference_stats"]["fail"]["count"]], [3, 2]);
    assert_eq!(get(&server, "stats")["model_stats"][1]["name"], "plain");
}

#[test]
fn a_configuration_that_contradicts_its_artifact_is_that_models_error() {
    let cases = [
        ("takes", config(&INPUT.replace("FP32", "INT64"), OUTPUT, BATCH), "ARGS[0] as int64"),
        ("size", config(&INPUT.replace("128", "64"), OUTPUT, BATCH), "[-1, 64]"),
        ("rank", config(INPUT, OUTPUT, ""), "[128]"),
        ("name", config(&INPUT.replace("[0]", "[1]"), OUTPUT, BATCH), "no input called ARGS[1]"),
        ("gives", config(INPUT, &OUTPUT.replace("FP32", "FP16"), BATCH), "RESULT[0] as float16"),
        ("reshape", config(&format!("{INPUT} reshape {{ shape: 9 }}"), OUTPUT, BATCH), "cannot be"),
        ("typo", "max_batch_sise: 8".into(), "max_batch_sise"),
    ];
    let mut configs = Vec::from_iter(cases.iter().map(|it| (it.0, it.1.clone())));
    configs.push(("good", config(INPUT, OUTPUT, BATCH)));
    let folder = repository(&configs);
    let server = Server::of(folder.path(), "");
    for (name, _, phrase) in cases {
        let (status, message) = server.infer(name, &rows(2, 0)).unwrap_err();
        assert!(
            status == 503 && message.contains(phrase) && message.contains("config.pbtxt"),
            "{message}"
        );
        assert_eq!(server.get(&format!("/v2/models/{name}/ready")).0, 503);
    }
    assert!(server.infer("good", &rows(2, 0)).is_ok());
    fs::write(folder.path().join("good/config.pbtxt"), "input {").unwrap();
    assert!(server.infer("good", &rows(2, 0)).unwrap_err().1.contains("is not valid"));
    fs::write(folder.path().join("good/config.pbtxt"), "response_cache { enable: true }").unwrap();
    assert!(server.infer("good", &rows(9, 0)).is_ok());
    assert!(server.log().contains("good have no effect: response_cache.enable"));
}

#[test]
fn requests_are_merged_only_where_the_configuration_says_so() {
    let batching = "max_batch_size: 10 dynamic_batching { max_queue_delay_microseconds: 60000000 }";
    let folder = repository(&[
        ("merged", batching.into()),
        ("apart", "max_batch_size: 10".into()),
        ("copies", "instance_group [{ count: 2 }, { kind: KIND_CPU }]".into()),
    ]);
    let server = Server::of(folder.path(), "");
    let answers = |model: &str| {
        let ask = |count| server.infer(model, &rows(count, count)).unwrap();
        thread::scope(|scope| {
            [1, 2, 3, 4].map(|it| scope.spawn(move || ask(it))).map(|it| it.join().unwrap())
        })
    };
    let alone = answers("apart");
    for (model, executions) in [("merged", 1), ("copies", 4)] {
        for (found, expected) in answers(model).iter().flatten().zip(alone.iter().flatten()) {
            crate::against_torch::assert_close(found, expected, model);
        }
        assert_eq!(
            get(&server, &format!("{model}/stats"))["model_stats"][0]["execution_count"],
            executions
        );
    }
    assert_eq!(get(&server, "apart/stats")["model_stats"][0]["execution_count"], 4);
    let threads = fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap();
    let names = threads.filter_map(|it| fs::read_to_string(it.unwrap().path().join("comm")).ok());
    assert_eq!(names.filter(|it| it.trim() == "aotload-model").count(), 1 + 1 + 3);
    let wrong = [Tensor::zeros(DType::F32, &[0, 128]).unwrap()];
    assert_eq!(server.infer("merged", &wrong).unwrap_err().0, 400);
}

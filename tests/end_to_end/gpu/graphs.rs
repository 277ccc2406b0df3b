//! Calls that repeat, as CUDA graphs.

use std::collections::BTreeMap;

use aotload::{LoadOptions, Tensor};
use simgpu::harness::{fail_call, inside, report};

use super::*;
use crate::against_torch::assert_model_replays;
use crate::answers::Answers;
use crate::command::{json, succeed};
use crate::fixtures::{self, logits, try_load, weights_of};
use crate::weights::zeroed;

fn with_graphs(name: &str) -> Model {
    let options = LoadOptions::new().check_inputs(false).cuda_graphs(true);
    try_load(options, &fixtures::path(name)).unwrap()
}

/// The recorded inputs, times `factor`.
fn inputs(factor: f32) -> Vec<Tensor> {
    let mut inputs = Answers::of(&fixtures::path(ONLY_CUBLAS)).calls().swap_remove(0).inputs;
    let values = Vec::from_iter(inputs[0].to_f32_vec().unwrap().iter().map(|it| it * factor));
    inputs[0] = Tensor::from_slice(inputs[0].shape(), &values).unwrap();
    inputs
}

/// The calls of the driver that queue work, for each token after the first few.
fn work_of_a_step(artifact: &str, flags: &str) -> BTreeMap<String, u64> {
    let [short, long] = [4, 14].map(|tokens| {
        let simulator = Simulator::new("--kernels skip");
        let flags = format!("--prompt-ids 1,2,3 --max-new-tokens {tokens} --temperature 0 {flags}");
        succeed(&mut generate(&simulator, &fixtures::path(artifact), &flags));
        simulator.report().assert_clean();
        simulator.report()
    });
    let queues_work = |name: &str| {
        ["Launch", "Memcpy", "Memset", "MemAlloc", "Gemm", "Capture"]
            .iter()
            .any(|it| name.contains(it))
    };
    let added = long.calls.iter().map(|(name, count)| (name.clone(), count - short.count(name)));
    let work = added.filter(|(name, count)| queues_work(name) && *count > 0);
    work.map(|(name, count)| (name, count.div_ceil(10))).collect()
}

#[test]
fn a_decoding_step_is_one_launch_and_two_copies() {
    let expected = ["cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2"];
    for artifact in [STATIC, PACKAGE, EMBEDDED, PAGED] {
        let expected = expected.map(|name| (name.into(), 1)).into();
        assert_eq!(work_of_a_step(artifact, ""), expected, "{artifact}");
    }
    let one_by_one = work_of_a_step(PACKAGE, "--no-cuda-graphs");
    assert!(one_by_one["cuLaunchKernel"] > 10 && !one_by_one.contains_key("cuGraphLaunch"));
}

#[test]
fn the_report_says_whether_graphs_were_used() {
    let run = |options: &str, flags: &str| {
        let simulator = Simulator::new(&format!("--kernels skip {options}"));
        let flags = format!("--prompt-ids 1,2,3 --max-new-tokens 6 {flags}");
        let command = || generate(&simulator, &fixtures::path(PACKAGE), &flags);
        (succeed(&mut command()).1, json(&mut command())["run"]["cuda_graphs"].take())
    };
    let (text, graphs) = run("", "");
    assert!(text.contains("CUDA graphs   4 calls ran as 1 graph\n"), "{text}");
    assert_eq!(graphs, serde_json::json!({"captures": 1, "launches": 4, "refusal": null}));

    let (text, graphs) = run("", "--no-cuda-graphs");
    assert!(!text.contains("CUDA graphs") && graphs.is_null(), "{text}");

    let (_, graphs) = run("--fail cuGraphInstantiateWithFlags", "");
    assert_eq!(graphs, serde_json::json!({"captures": 1, "launches": 3, "refusal": null}));
}

#[test]
fn new_inputs_give_new_results_and_held_outputs_stay_as_they_are() {
    inside("", || {
        let (mut plain, mut graphed) =
            (fixtures::load(&fixtures::path(ONLY_CUBLAS)), with_graphs(ONLY_CUBLAS));
        let mut held = Vec::new();
        for step in 0..24 {
            let inputs = inputs(step as f32);
            held.push((graphed.run(&inputs).unwrap(), bytes_of(&plain.run(&inputs).unwrap())));
            assert!(
                held.iter().all(|(outputs, expected)| bytes_of(outputs) == *expected),
                "{step}"
            );
            // At first none is held into the next call, then one, and then all.
            held.drain(..held.len().saturating_sub([0, 1, 99][step / 8]));
        }
        let graphs = graphed.cuda_graphs().unwrap();
        assert!((13..24).contains(&graphs.launches) && graphs.captures <= 8, "{graphs:?}");
        assert_eq!(plain.cuda_graphs(), None);
        drop((plain, graphed, held));
        report().assert_clean();
    });
}

#[test]
fn a_graph_uses_the_weights_that_have_replaced_the_old_ones() {
    inside("", || {
        let (name, artifact) = (weights::ARTIFACT, fixtures::path(weights::ARTIFACT));
        let (zeros, answers) = (zeroed(&weights_of(name)), Answers::of(&artifact));
        let load = || {
            try_load(LoadOptions::new().cuda_graphs(true).weights(&zeros.path), &artifact).unwrap()
        };
        // With a neighbour that shares them, the new weights go to another address.
        for has_neighbour in [false, true] {
            let (_neighbour, mut model) = (has_neighbour.then(load), load());
            (0..3).for_each(|_| _ = model.run(&answers.calls()[0].inputs).unwrap());
            let before = report().count("cuGraphLaunch");
            model.replace_weights(&[weights_of(name)]).unwrap();
            (0..3).for_each(|_| assert_model_replays(&mut model, &artifact, &answers));
            assert!(before > 0 && report().count("cuGraphLaunch") > before);
        }
        report().assert_clean();
    });
}

#[test]
fn a_failure_at_each_call_of_a_capture_or_a_launch_harms_no_later_call_and_leaves_nothing() {
    inside("", || {
        let expected = bytes_of(&with_graphs(ONLY_CUBLAS).run(&inputs(2.0)).unwrap());
        let mut failed_calls = Vec::new();
        for number in 1.. {
            let mut model = with_graphs(ONLY_CUBLAS);
            fail_call(number);
            let outcomes = [(); 3].map(|()| model.run(&inputs(2.0)).and_then(|it| fetched(&it)));
            let failed_call = report().failed_call;
            fail_call(0);
            assert!(outcomes.iter().filter(|it| it.is_err()).count() <= 1, "{failed_call:?}");
            let later = [(); 3].map(|()| bytes_of(&model.run(&inputs(2.0)).unwrap()));
            let is_right = outcomes.into_iter().flatten().chain(later).all(|it| it == expected);
            assert!(is_right && model.cuda_graphs().unwrap().launches > 0, "{failed_call:?}");
            drop(model);
            report().assert_clean();
            let Some(failed_call) = failed_call else { break };
            failed_calls.push(failed_call);
        }
        for call in [
            "cuModuleLoadData",
            "cuLaunchKernel",
            "cublasSetWorkspace_v2",
            "cuStreamBeginCapture_v2",
            "cuStreamEndCapture",
            "cuGraphInstantiateWithFlags",
            "cuGraphDestroy",
            "cuGraphLaunch",
        ] {
            assert!(failed_calls.iter().any(|it| it == call), "{call} was not among them");
        }
    });
}

#[test]
fn a_device_assert_in_a_graph_poisons_the_context() {
    inside("--kernels skip --assert-at 200", || {
        let mut model = with_graphs(PACKAGE);
        let error = (0..20).find_map(|at| logits(&mut model, &[1], at).err()).unwrap();
        assert!(report().count("cuGraphLaunch") > 0);
        assert!(matches!(error.kind(), aotload::ErrorKind::GpuPoisoned(_)), "{error}");
    });
}

#[test]
fn a_result_that_views_a_weight_is_still_a_copy() {
    inside("", || {
        let (name, artifact) = ("cuda/2.11-view.so", fixtures::path("cuda/2.11-view.so"));
        let mut model = with_graphs(name);
        (0..4).for_each(|_| assert_model_replays(&mut model, &artifact, &Answers::of(&artifact)));
        assert!(model.cuda_graphs().unwrap().launches > 0);
    });
}

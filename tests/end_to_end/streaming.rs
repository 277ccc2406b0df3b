//! Models in less memory than their weights take.

use std::fs::{self, File};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use aotload::{ErrorKind, LoadMode, LoadOptions, Model, StorageReads, Tensor};
use aotload_engine::{EngineOptions, Request};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::against_torch::exports;
use crate::answers::Answers;
use crate::command::*;
use crate::fixtures::{self, *};

pub fn least_of(outcome: Option<&ErrorKind>) -> u64 {
    let Some(&ErrorKind::BudgetTooSmall { least_bytes, .. }) = outcome else {
        panic!("{outcome:?}")
    };
    least_bytes
}

/// With room for this share of its weights.
pub fn load_within(options: LoadOptions, artifact: &Path, share: f64) -> Model {
    let options = options.check_inputs(false);
    let least =
        least_of(try_load(options.clone().memory(0), artifact).err().as_ref().map(|it| it.kind()));
    let weights = try_load(options.clone(), artifact).unwrap().report().weight_bytes;
    try_load(options.memory(least + (weights as f64 * share) as u64), artifact).unwrap()
}

/// The bytes of the outputs of all recorded calls.
pub fn replayed(model: &mut Model, artifact: &Path) -> Vec<Vec<u8>> {
    let calls = Answers::of(artifact).calls();
    let outputs = calls.iter().flat_map(|call| model.run(&call.inputs).unwrap());
    outputs.map(|it| it.to_bytes().unwrap()).collect()
}

/// The bits of the logits of three texts that run side by side, and what was read for them.
fn engine_bits(
    artifact: &Path,
    share: Option<f64>,
    seed: u32,
) -> (Vec<Vec<u32>>, Option<StorageReads>) {
    let load = |options| {
        let options = EngineOptions::new().load_options(options).parallel(3).kv_memory(2 << 20);
        // SAFETY: it is our own export.
        unsafe { options.load(artifact) }
    };
    let within = |share: f64| {
        let least = least_of(load(LoadOptions::new().memory(0)).err().unwrap().model_failure());
        let weights = load(LoadOptions::new()).unwrap().model().report().weight_bytes;
        LoadOptions::new().memory(least + (weights as f64 * share) as u64)
    };
    let mut engine = load(share.map_or_else(LoadOptions::new, within)).unwrap();
    let seen = [(); 3].map(|()| Arc::new(Mutex::new(Vec::new())));
    let request = |(seen, len): (&Arc<Mutex<Vec<u32>>>, u32)| {
        let mut request =
            Request::new(Vec::from_iter((0..len).map(|at| (at * 7 + seed + len) % 90)));
        (request.max_new_tokens, request.sampling.seed) = (5, Some(seed.into()));
        let seen = Arc::clone(seen);
        request.mask = Some(Arc::new(move |_, _, logits| {
            seen.lock().unwrap().extend(logits.iter().map(|it| it.to_bits()));
            Ok(())
        }));
        request
    };
    engine.generate(seen.iter().zip([1, 9, 150]).map(request)).unwrap();
    (seen.map(|it| it.lock().unwrap().clone()).into(), engine.model().storage_reads())
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(28), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_stock_file_gives_the_same_bits_under_any_budget(
        name in prop::sample::select(&[
            DEMO, STATIC, MISALIGNED, APPENDED, DYNAMIC, BIASED, BLOB, OPERATORS,
            "artifacts/2.11-convolutions.so", "artifacts/2.11-quantized.so",
        ][..]),
        share in 0.0..1.1, threads in 1..4usize, is_direct: bool,
    ) {
        let (artifact, options) = (&fixtures::path(name), LoadOptions::new().threads(threads).seed(1));
        let mut resident = try_load(options.clone().check_inputs(false), artifact).unwrap();
        let options = if is_direct { options } else { options.load_mode(LoadMode::Read) };
        let mut model = load_within(options, artifact, share);
        prop_assert!(replayed(&mut model, artifact) == replayed(&mut resident, artifact));
        if LANGUAGE_MODELS.contains(&name) && (0.3..0.5).contains(&share) {
            prop_assert!(model.storage_reads().unwrap().bytes > 0);
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn our_packages_give_the_same_logits_under_any_budget(
        name in prop::sample::select(&[EXPORTED, PAGED, WITH_MANIFEST][..]), share in 0.0..1.0, seed in 0..99u32,
    ) {
        let [(streamed, reads), (resident, _)] = [Some(share), None].map(|it| engine_bits(&fixtures::path(name), it, seed));
        prop_assert!(streamed == resident && !resident[2].is_empty() && (reads.is_some() || share > 0.2));
    }

    #[test]
    #[ignore = "needs PyTorch: tests/torch/run"]
    fn experts_give_the_same_logits_under_any_budget(share in 0.0..0.9, seed in 0..99u32) {
        let [(streamed, reads), (resident, _)] = [Some(share), None].map(|it| engine_bits(&exports().join("experts.pt2"), it, seed));
        prop_assert!(streamed == resident && reads.unwrap().expert_misses > 0);
    }
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn the_kernels_count_stays_within_the_budget_and_a_prompt_reads_each_expert_once() {
    let artifact = exports().join("experts.pt2");
    let flags = format!("{} --max-new-tokens 20 --seed 1", prompt_ids(&Vec::from_iter(0..200)));
    let least = least_budget(&artifact);
    let budget = least + (100 << 20);
    let [whole, streamed, smallest] = [1 << 30, budget, least]
        .map(|it| json(&mut generate(&artifact, &format!("{flags} --memory {it}"))));
    assert!(tokens(&streamed) == tokens(&whole) && tokens(&smallest) == tokens(&whole));
    let number = |report: &serde_json::Value, path| report.pointer(path).unwrap().as_f64().unwrap();
    let peak = |report| number(report, "/run/peak_host_bytes") as u64;
    assert!(peak(&streamed) <= budget && peak(&whole) > budget, "{streamed}");
    assert!(peak(&smallest) <= least, "{smallest}");
    assert!(
        number(&streamed, "/run/prefill_storage/read_bytes")
            <= number(&streamed, "/load/paged_bytes")
    );
    assert!(number(&streamed, "/run/decode_storage/expert_hit_rate") > 0.1);
}

#[test]
fn a_model_that_fits_is_not_streamed() {
    let model = load_within(LoadOptions::new(), &fixtures::path(DEMO), 1.0);
    assert_eq!((model.storage_reads(), model.report().paged_bytes), (None, 0));
}

fn least_budget(artifact: &Path) -> u64 {
    json(&mut inspect(artifact, "--memory 1GiB"))["plan"]["least_budget_bytes"].as_u64().unwrap()
}

/// In KiB, with room for about half of the demo's weights.
fn tight_budget() -> u64 {
    least_budget(&fixtures::path(DEMO)) / 1024 + 600
}

#[test]
fn too_small_a_budget_is_refused_with_the_least_that_does() {
    let command = |budget: &str| {
        generate(
            &fixtures::path(DEMO),
            &format!("--prompt Once --max-new-tokens 3 --memory {budget}"),
        )
    };
    assert_refused(
        &mut command("1MiB"),
        &["needs at least", "--memory allows 1.0 MiB", "help: raise --memory"],
    );
    let refusal = String::from_utf8(command("1MiB").output().unwrap().stderr).unwrap();
    let least: u64 =
        refusal.split("at least ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    succeed(&mut command(&format!("{least}MiB")));
    assert_refused(&mut command(&format!("{}MiB", least - 1)), &[&format!("at least {least} MiB")]);
}

#[test]
fn inspect_foretells_what_the_report_counts() {
    let (artifact, budget) = (&fixtures::path(DEMO), format!("--memory {}KiB", tight_budget()));
    let (text, _) = succeed(&mut inspect(artifact, &budget));
    for phrase in
        ["left in storage", "a token would read about", "tokens/s", "is the least that would do"]
    {
        assert!(text.contains(phrase) && !text.contains("constants"), "{text}");
    }
    let plan = &json(&mut inspect(artifact, &budget))["plan"];
    let command =
        || generate(artifact, &format!("--prompt Once --max-new-tokens 30 --ignore-eos {budget}"));
    let report = json(&mut command());
    assert_eq!(report["load"]["call_read_bytes"], plan["call_read_bytes"]);
    let read = report["run"]["decode_storage"]["read_bytes"].as_f64().unwrap();
    assert!((0.8..1.3).contains(&(read / plan["call_read_bytes"].as_f64().unwrap())), "{report}");
    let (_, notes) = succeed(&mut command());
    assert!(notes.contains("do not fit in memory") && notes.contains("each token"), "{notes}");
}

#[test]
fn bench_draws_speed_against_memory() {
    let plot = scratch("speed.svg", "");
    let flags = format!(
        "--samples 1 --memory {}KiB,1GiB --plot {}",
        tight_budget() - 240,
        plot.path.display()
    );
    let rows = &json(&mut aotload("bench", &fixtures::path(DEMO), &flags))["results"];
    assert_eq!(rows[1]["memory"], 1 << 30);
    let reads = |at: usize| rows[at]["metrics"].get("decode_read_bytes").is_some();
    assert!(reads(0) && !reads(1), "{rows}");
    let svg = fs::read_to_string(&plot.path).unwrap();
    assert!(svg.contains("--memory, GiB") && svg.matches("<circle").count() == 2);
}

#[test]
fn written_and_replaced_weights_count_though_they_are_streamed() {
    let artifact = &fixtures::path(DEMO);
    let [streamed, resident] = [0.4, 2.0].map(|share| {
        let mut model = load_within(LoadOptions::new(), artifact, share);
        let before = logits(&mut model, &[1, 2], 0).unwrap();
        let matrices =
            model.constants().iter().filter(|it| it.is_parameter() && it.shape().len() == 2);
        for name in Vec::from_iter(matrices.map(|it| it.name().to_owned())) {
            let old = model.read_constant(&name).unwrap();
            let mut moved = old.to_bytes().unwrap();
            moved.rotate_left(64);
            model
                .write_constants(&[(
                    &name,
                    &Tensor::from_bytes(old.dtype(), old.shape(), &moved).unwrap(),
                )])
                .unwrap();
        }
        let after = [(); 2].map(|()| logits(&mut model, &[1, 2], 0).unwrap());
        assert!(before != after[0] && model.storage_reads().is_some() == (share < 1.0));
        after
    });
    assert!(streamed == resident);

    let [streamed, resident] = [0.0, 2.0].map(|share| {
        let mut model = load_within(LoadOptions::new(), &fixtures::path(BLOB), share);
        model.replace_weights(&[weights_of(BLOB)]).unwrap();
        replayed(&mut model, &fixtures::path(BLOB))
    });
    assert!(streamed == resident);
}

#[test]
fn a_file_that_is_cut_short_is_an_error() {
    let copy = scratch("model", read(DEMO));
    let mut model = load_within(LoadOptions::new(), &copy.path, 0.4);
    let expected = logits(&mut model, &[1; 64], 0).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| File::options().write(true).open(&copy.path).unwrap().set_len(9).unwrap());
        loop {
            match logits(&mut model, &[1; 64], 0) {
                Ok(found) => assert!(found == expected),
                Err(error) => {
                    break assert!(matches!(error.kind(), ErrorKind::FileChanged), "{error}");
                }
            }
        }
    });
}

#[test]
fn a_size_of_one_is_tried_in_a_child_while_weights_are_streamed() {
    let artifact = &fixtures::path(DEMO);
    let least = least_of(
        try_load(LoadOptions::new().memory(0), artifact).err().as_ref().map(|it| it.kind()),
    );
    let [streamed, resident] = [least + (500 << 10), 1 << 30].map(|budget| {
        let mut model = try_load(LoadOptions::new().memory(budget), artifact).unwrap();
        [(&[1, 2][..], 0), (&[3], 2), (&[4], 3)]
            .map(|(tokens, at)| logits(&mut model, tokens, at).unwrap())
    });
    assert!(streamed == resident);
}

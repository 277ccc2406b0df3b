//! The library's own promises.

use std::{fs, thread};

use aotload::{DType, ErrorKind, LoadOptions, Model, Tensor};

use crate::against_torch::assert_model_replays;
use crate::answers::Answers;
use crate::fixtures::{self, *};

#[test]
fn it_lists_inputs_outputs_and_constants() {
    let model = load(&fixtures::path(STATIC));
    assert_eq!((model.input_names().len(), model.output_names().len()), (2, 1));
    let constant = |name: &str| {
        let found = model.constants().iter().find(|constant| constant.name() == name).unwrap();
        (found.dtype(), found.shape(), found.bytes())
    };
    assert_eq!(
        constant("layers.1.self_attn.cache.v_cache"),
        (DType::F32, &[1, 2, 160, 10][..], 12_800)
    );
    // It is a view of a quarter of its storage.
    assert_eq!(constant("layers.0.self_attn.k_proj.weight"), (DType::F32, &[20, 40][..], 3_200));
}

#[test]
fn it_gives_the_call_spec_and_the_metadata() {
    let model = load(&fixtures::path(DYNAMIC));
    let [takes, gives] = <[&str; 2]>::from(model.call_spec())
        .map(|it| serde_json::from_str::<serde_json::Value>(it).unwrap());
    assert_eq!(takes[1]["children_spec"][0]["children_spec"].as_array().unwrap().len(), 2);
    assert!(gives[1]["type"].is_null());
    assert_eq!(model.metadata()["AOTI_DEVICE_KEY"], "cpu");
}

/// What the kernel says of our mapping of `file`: the resident and the private kibibytes.
pub fn mapped_kibibytes(file: &Scratch) -> [u64; 2] {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let entry = maps.split_once(file.path.to_str().unwrap()).unwrap().1;
    ["Rss:", "Anonymous:"].map(|field| {
        entry.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    })
}

#[test]
fn weights_are_read_from_the_file_and_only_the_kv_cache_becomes_private() {
    let copy = scratch("stories.pt2", read(DEMO));
    let mut model = load(&copy.path);
    assert_eq!(mapped_kibibytes(&copy)[1], 0);
    logits(&mut model, &[1; 256], 0).unwrap();
    let [resident, private] = mapped_kibibytes(&copy);
    assert!(resident * 1024 >= model.report().weight_bytes);
    // Six caches of 32 KiB, each of which may straddle one more page.
    assert!((192..=216).contains(&private), "{private} KiB");
}

#[test]
fn two_loads_of_one_file_share_no_state() {
    for artifact in LANGUAGE_MODELS.map(fixtures::path) {
        let continuation = |model: &mut Model| logits(model, &[9], 1).unwrap();
        let (mut first, mut second) = (load(&artifact), load(&artifact));
        logits(&mut first, &[1], 0).unwrap();
        let expected = continuation(&mut first);
        logits(&mut second, &[2], 0).unwrap();
        assert_ne!(continuation(&mut second), expected);
        drop(second);
        assert_eq!(continuation(&mut first), expected);
    }
}

#[test]
fn models_load_run_and_drop_on_any_thread() {
    let run = |model: &mut Model| {
        (0..20).map(|position| logits(model, &[position], position).unwrap()).last()
    };
    thread::scope(|scope| {
        for artifact in LANGUAGE_MODELS.map(fixtures::path) {
            let mut moved = load(&artifact);
            scope.spawn(move || assert_eq!(run(&mut moved), run(&mut load(&artifact))));
        }
    });
}

#[test]
fn a_failed_range_check_is_an_error_and_the_model_goes_on() {
    for artifact in [STATIC, APPENDED, DYNAMIC, BIASED].map(fixtures::path) {
        let mut model = load(&artifact);
        let expected = logits(&mut model, &[1], 0).unwrap();
        for (token, position) in [(VOCABULARY, 0), (1, CONTEXT)] {
            let error = logits(&mut model, &[token as i32], position as i32).unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::Execution(why) if why.contains("out of bounds")),
                "{error}"
            );
        }
        assert_eq!(logits(&mut model, &[1], 0).unwrap(), expected);
    }
}

#[test]
fn a_failed_range_check_in_a_parallel_region_is_an_error_too() {
    let (artifact, answers) = (fixtures::path(OPERATORS), Answers::of(&fixtures::path(OPERATORS)));
    for (threads, wrong_at) in [(1, 0), (2, 0), (2, 8191), (5, 4000)] {
        let mut model = try_load(LoadOptions::new().threads(threads), &artifact).unwrap();
        let at_rest = model.working_memory();
        let mut inputs = answers.calls().remove(0).inputs;
        let mut indices = inputs[3].to_vec::<i64>().unwrap();
        indices[wrong_at] = 1000;
        inputs[3] = Tensor::from_slice(&[8192], &indices).unwrap();
        let error = model.run(&inputs).unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Execution(why) if why.contains("out of bounds")),
            "{error}"
        );
        assert_eq!(model.working_memory().held_bytes, at_rest.held_bytes);
        assert_model_replays(&mut model, &artifact, &answers);
    }
}

#[test]
fn a_packages_kernels_get_no_more_threads_than_its_parallel_sums_have_slots() {
    let threads = |slots: &str, pragma: &str, requested: usize| {
        let source =
            format!(" float sum_arr[{slots}];\n sum_arr[i] = 0;\n {pragma}\n sum_arr[tid] = own;");
        let members = [
            ("data/aotinductor/model/m.so", &read(STATIC)[..]),
            ("data/aotinductor/model/m.kernel.cpp", source.as_bytes()),
        ];
        let package = scratch("model.pt2", zip(&members, zip::CompressionMethod::Stored));
        try_load(LoadOptions::new().threads(requested), &package.path)
            .map(|model| model.report().kernel_threads)
    };
    assert_eq!(threads("1", "#pragma omp parallel", 0).unwrap(), 1);
    assert_eq!(threads("3", "#pragma omp parallel", 4).unwrap(), 3);
    assert_eq!(threads("3", "#pragma omp parallel num_threads(3)", 4).unwrap(), 4);
    assert_eq!(threads("max_threads", "#pragma omp parallel", 4).unwrap(), 4);
}

#[test]
fn tensors_refuse_what_does_not_fit() {
    let tensor = Tensor::from_slice(&[2], &[true, false]).unwrap();
    assert_eq!(tensor.to_vec::<bool>().unwrap(), [true, false]);
    for error in [
        Tensor::from_slice(&[3], &[1f32, 2.0]).unwrap_err(),
        Tensor::from_bytes(DType::F32, &[usize::MAX, 2], &[]).unwrap_err(),
        tensor.select(0, 2).unwrap_err(),
        tensor.select(1, 0).unwrap_err(),
        tensor.to_vec::<u8>().unwrap_err(),
        tensor.to_f32_vec().unwrap_err(),
        try_load(LoadOptions::new().threads(usize::MAX), &fixtures::path(DEMO)).unwrap_err(),
    ] {
        assert!(matches!(error.kind(), ErrorKind::InvalidInput(_)), "{error}");
    }
}

#[test]
fn a_bare_librarys_kernels_get_two_threads_unless_more_are_known_to_be_safe() {
    let library = scratch("model.so", library_of(DEMO));
    let threads = |options: LoadOptions, path: &std::path::Path| {
        let model = try_load(options.threads(6), path).unwrap();
        (model.report().threads, model.report().kernel_threads)
    };
    let (name, source) =
        members_of(DEMO).into_iter().find(|it| it.0.ends_with(".kernel.cpp")).unwrap();
    assert_eq!(threads(LoadOptions::new(), &library.path), (6, 2));
    assert_eq!(threads(LoadOptions::new().exporter_cores(4), &library.path), (6, 4));
    assert_eq!(threads(LoadOptions::new(), &fixtures::path(APPENDED)), (6, 6));

    // Its own source shows that it has no such sums.
    let beside = library.path.with_file_name(name.rsplit('/').next().unwrap());
    std::fs::write(&beside, "// of another export").unwrap();
    assert_eq!(threads(LoadOptions::new(), &library.path), (6, 2));
    std::fs::write(beside, source).unwrap();
    assert_eq!(threads(LoadOptions::new(), &library.path), (6, 6));
}

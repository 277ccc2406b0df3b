//! Weights that come from outside the artifact, at the load or later.

use std::fs;
use std::path::Path;

use aotload::{ErrorKind, LoadOptions, Model, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::against_torch::assert_model_replays;
use crate::answers::Answers;
use crate::command::{assert_refused, generate, json, tokens};
use crate::fixtures::{self, *};

type Tensors<'a> = Vec<(String, TensorView<'a>)>;

/// A copy of a checkpoint, after `change` has had its tensors.
pub fn changed(checkpoint: &Path, change: impl FnOnce(&mut Tensors)) -> Scratch {
    let bytes = fs::read(checkpoint).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|one, other| one.0.cmp(&other.0));
    change(&mut tensors);
    scratch("changed.safetensors", safetensors::serialize(tensors, None).unwrap())
}

/// The same tensors, with nothing but zeros.
pub fn zeroed(checkpoint: &Path) -> Scratch {
    let mut bytes = fs::read(checkpoint).unwrap();
    let header = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    bytes[8 + header..].fill(0);
    scratch("zeros.safetensors", bytes)
}

fn with_weights(artifact: &str, weights: &Path) -> Result<Model, aotload::Error> {
    try_load(LoadOptions::new().trust_inputs(true).weights(weights), &fixtures::path(artifact))
}

fn assert_gives_torchs_results(model: &mut Model, artifact: &str) {
    assert_model_replays(model, artifact.as_ref(), &Answers::of(&fixtures::path(artifact)));
}

fn is_mapped(file: &Scratch) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains(file.path.to_str().unwrap())
}

#[test]
fn a_weightless_artifact_is_filled_from_a_checkpoint() {
    for artifact in [WEIGHTLESS, WEIGHTLESS_FOLDED] {
        assert_gives_torchs_results(
            &mut with_weights(artifact, &weights_of(artifact)).unwrap(),
            artifact,
        );
    }
    let library = scratch("model.so", library_of(BLOB));
    let mut model = try_load(LoadOptions::new().weights(weights_of(BLOB)), &library.path).unwrap();
    assert_gives_torchs_results(&mut model, BLOB);
}

#[test]
fn a_checkpoint_may_be_a_folder_of_shards_with_tensors_to_spare() {
    let first = changed(&weights_of(WEIGHTLESS), |all| all.truncate(1));
    let rest = changed(&weights_of(WEIGHTLESS), |all| all[0].0 = "unused".into());
    fs::copy(&rest.path, first.path.with_file_name("rest.safetensors")).unwrap();
    fs::write(first.path.with_file_name("config.json"), "{}").unwrap();
    let mut model = with_weights(WEIGHTLESS, first.path.parent().unwrap()).unwrap();
    assert_gives_torchs_results(&mut model, WEIGHTLESS);
}

#[test]
fn a_tensor_that_goes_unused_while_a_weight_stays_is_an_error() {
    let misspelt = changed(&weights_of(BLOB), |all| all[0].0 = "skale".into());
    let mut model = load(&fixtures::path(BLOB));
    for error in [
        with_weights(BLOB, &misspelt.path).unwrap_err(),
        model.replace_weights(&[&misspelt.path]).unwrap_err(),
    ] {
        assert!(error.to_string().contains("they lack scale, and have skale"), "{error}");
    }
}

#[test]
fn wrong_weights_are_refused_by_name_and_change_nothing() {
    type Change = fn(&mut Tensors);
    let changes: [(Change, &str); 3] = [
        (
            |all| all[2].1 = TensorView::new(Dtype::F32, vec![16, 11], &[0; 704]).unwrap(),
            "view must be float32 [11, 16], not float32 [16, 11]",
        ),
        (
            |all| all[2].1 = TensorView::new(Dtype::BF16, vec![11, 16], &[0; 352]).unwrap(),
            "not bfloat16 [11, 16]",
        ),
        (
            |all| all.iter_mut().for_each(|it| it.0.insert_str(0, "model.")),
            "they have model.scale, ",
        ),
    ];
    let (mut model, zeros) = (load(&fixtures::path(BLOB)), zeroed(&weights_of(BLOB)));
    let cut = scratch("cut.safetensors", &fs::read(&zeros.path).unwrap()[..900]);
    let wrong = changes.map(|(change, phrase)| (changed(&zeros.path, change), phrase));
    for (file, phrase) in wrong.iter().chain([&(cut, "is not a whole safetensors file")]) {
        for error in [
            with_weights(WEIGHTLESS, &file.path).unwrap_err(),
            model.replace_weights(&[&file.path]).unwrap_err(),
        ] {
            assert!(
                matches!(error.kind(), ErrorKind::WrongWeights(why) if why.contains(phrase)),
                "{error}"
            );
        }
    }
    let square = Tensor::from_slice(&[9, 9], &[0f32; 81]).unwrap();
    for name in ["view", "absent"] {
        let error = model.write_constants(&[("scale", &square), (name, &square)]).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
    assert_gives_torchs_results(&mut model, BLOB);

    let partial = changed(&zeros.path, |all| all.truncate(1));
    let mut command = generate(&fixtures::path(WEIGHTLESS), "--weights");
    assert_refused(
        command.arg(&partial.path),
        &["they lack view, transposed", "inspect --constants"],
    );
}

#[test]
fn replaced_weights_are_mapped_in_place_of_the_old_and_folded_again() {
    for artifact in [WEIGHTLESS, WEIGHTLESS_FOLDED, BLOB] {
        let (zeros, right) =
            (zeroed(&weights_of(artifact)), changed(&weights_of(artifact), |_| ()));
        let mut model = with_weights(artifact, &zeros.path).unwrap();
        let inputs = Answers::of(&fixtures::path(artifact)).calls().remove(0).inputs;
        assert_eq!(model.run(&inputs).unwrap()[0].to_f32_vec().unwrap(), [0.0; 27]);
        assert!(is_mapped(&zeros));
        model.replace_weights(&[&right.path]).unwrap();
        assert!(is_mapped(&right) && !is_mapped(&zeros));
        assert_gives_torchs_results(&mut model, artifact);
    }
}

#[test]
fn constants_are_written_in_place_and_folded_again() {
    for artifact in [WEIGHTLESS, WEIGHTLESS_FOLDED, BLOB] {
        let (zeros, right) =
            (zeroed(&weights_of(artifact)), Answers::from_file(&weights_of(artifact)));
        let mut model = with_weights(artifact, &zeros.path).unwrap();
        let values =
            ["view", "transposed", "scale"].map(|name| (name, right.tensor(name).unwrap()));
        model.write_constants(&values.each_ref().map(|(name, tensor)| (*name, tensor))).unwrap();
        assert_eq!(
            model.read_constant("transposed").unwrap().to_bytes().unwrap(),
            values[1].1.to_bytes().unwrap()
        );
        assert_gives_torchs_results(&mut model, artifact);
    }
}

#[test]
fn a_replacement_keeps_the_kv_cache() {
    let calls = Answers::of(&fixtures::path(BLOB)).calls();
    let mut model = load(&fixtures::path(BLOB));
    model.run(&calls[0].inputs).unwrap();
    model.replace_weights(&[weights_of(BLOB)]).unwrap();
    crate::against_torch::assert_close(
        &model.run(&calls[1].inputs).unwrap()[0],
        &calls[1].outputs[0],
        "the second call",
    );
}

#[test]
fn a_checkpoint_that_is_overwritten_is_noticed() {
    let file = changed(&weights_of(BLOB), |_| ());
    let mut model = with_weights(BLOB, &file.path).unwrap();
    fs::write(&file.path, "").unwrap();
    let error = model.run(&Answers::of(&fixtures::path(BLOB)).calls()[0].inputs).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::FileChanged), "{error}");
    model.replace_weights(&[weights_of(BLOB)]).unwrap();
    assert_gives_torchs_results(&mut model, BLOB);
}

#[test]
fn the_command_generates_with_other_weights() {
    let (artifact, flags) =
        (fixtures::path(BIASED), "--prompt-ids 1,2 --temperature 0 --max-new-tokens 3");
    let zeros = [0; 160];
    let norm = [("norm.weight", TensorView::new(Dtype::F32, vec![40], &zeros).unwrap())];
    let file = scratch("norm.safetensors", safetensors::serialize(norm, None).unwrap());
    assert_ne!(tokens(&json(&mut generate(&artifact, flags))), [0; 3]);
    assert_eq!(tokens(&json(generate(&artifact, flags).arg("--weights").arg(&file.path))), [0; 3]);
}

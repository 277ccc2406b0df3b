//! `aotload run`

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use simgpu::harness::Simulator;

use crate::against_torch::assert_close;
use crate::answers::Answers;
use crate::command::{assert_refused, json, succeed};
use crate::fixtures::{self, *};

const AOTLOAD: &str = env!("CARGO_BIN_EXE_aotload");

/// The inputs of the first call that torch answered, after `change` has had them.
fn inputs_of(artifact: &str, change: impl FnOnce(&mut Vec<(String, TensorView)>)) -> Scratch {
    let answers = fs::read(fixtures::path(artifact).with_extension("answers.safetensors")).unwrap();
    let mut all = SafeTensors::deserialize(&answers).unwrap().tensors();
    all.sort_by(|one, other| one.0.cmp(&other.0));
    let inputs = all
        .into_iter()
        .filter_map(|(key, view)| Some((key.strip_prefix("call0.in")?.into(), view)));
    let mut inputs = inputs.collect();
    change(&mut inputs);
    scratch("in.safetensors", safetensors::serialize(inputs, None).unwrap())
}

fn run(mut program: Command, artifact: &str, inputs: &Path) -> Command {
    program.arg("run").arg(fixtures::path(artifact)).arg("--inputs").arg(inputs);
    program.arg("--outputs").arg(inputs.with_file_name("out.safetensors"));
    program
}

#[test]
fn the_outputs_are_torchs_on_the_cpu_and_on_a_gpu() {
    let simulator = Simulator::new("");
    for artifact in [OPERATORS, DEMO, "cuda/2.11-only-cublas.so"] {
        let inputs = inputs_of(artifact, |_| ());
        let report = json(&mut run(simulator.command(AOTLOAD), artifact, &inputs.path));
        let written = Answers::from_file(&inputs.path.with_file_name("out.safetensors"));
        let expected = Answers::of(&fixtures::path(artifact)).calls().remove(0).outputs;
        assert_eq!(report["outputs"].as_array().unwrap().len(), expected.len());
        for (position, torchs) in expected.iter().enumerate() {
            assert_close(&written.tensor(&position.to_string()).unwrap(), torchs, artifact);
            assert_eq!(report["outputs"][position]["shape"], serde_json::json!(torchs.shape()));
        }
    }
}

#[test]
fn a_wrong_type_size_count_or_name_is_an_error_and_keeps_the_old_outputs() {
    type Change = fn(&mut Vec<(String, TensorView)>);
    let changes: [(Change, &str); 5] = [
        (
            |it| it[2].1 = TensorView::new(Dtype::I32, vec![2, 32], &[0; 256]).unwrap(),
            "takes float32 [2, 32] as input 2, not int32 [2, 32]",
        ),
        (
            |it| it[2].1 = TensorView::new(Dtype::F32, vec![2, 16], &[0; 128]).unwrap(),
            "not float32 [2, 16]",
        ),
        (|it| it[2].1 = TensorView::new(Dtype::F8_E8M0, vec![1], &[0]).unwrap(), "input 2 in"),
        (|it| drop(it.pop()), "takes 4 inputs, not 3"),
        (
            |it| it[1].0 = "heads".into(),
            r#"no tensor called "1", and has ["0", "2", "3", "heads"]"#,
        ),
    ];
    for (change, phrase) in changes {
        let inputs = inputs_of(OPERATORS, change);
        let outputs = inputs.path.with_file_name("out.safetensors");
        fs::write(&outputs, "old").unwrap();
        assert_refused(&mut run(Command::new(AOTLOAD), OPERATORS, &inputs.path), &[phrase]);
        assert_eq!(fs::read(outputs).unwrap(), b"old");
    }
}

#[test]
fn a_file_that_is_no_input_or_would_be_overwritten_is_refused() {
    for (name, phrase) in
        [("in.npy", "not a safetensors file"), ("out.safetensors", "overwrite an input")]
    {
        let inputs = scratch(name, "something else");
        assert_refused(&mut run(Command::new(AOTLOAD), OPERATORS, &inputs.path), &[phrase]);
    }
}

#[test]
fn an_artifact_with_no_input_checks_runs_only_on_trust() {
    let inputs = inputs_of(STATIC, |_| ());
    let command = || run(Command::new(AOTLOAD), STATIC, &inputs.path);
    assert_refused(&mut command(), &["what types and shapes", "--trust-inputs"]);
    succeed(command().arg("--trust-inputs"));
}

#[test]
fn no_output_replaces_a_shard_or_a_file_of_an_unzipped_package() {
    let inputs = inputs_of(BLOB, |_| ());
    let (folder, unzipped) =
        (inputs.path.with_file_name("weights"), inputs.path.with_file_name("unzipped"));
    fs::create_dir(&folder).unwrap();
    fs::copy(weights_of(BLOB), folder.join("shard.safetensors")).unwrap();
    let package = fs::File::open(fixtures::path(BLOB)).unwrap();
    zip::ZipArchive::new(package).unwrap().extract(&unzipped).unwrap();
    let command = |output: &Path| {
        let mut command = Command::new(AOTLOAD);
        command.arg("run").arg(&unzipped).arg("--weights").arg(&folder);
        command.arg("--inputs").arg(&inputs.path).arg("--outputs").arg(output);
        command
    };
    let own = members_of(BLOB).into_iter().filter(|it| it.0.contains("aotinductor"));
    for file in own.map(|it| unzipped.join(it.0)).chain([folder.join("shard.safetensors")]) {
        assert_refused(&mut command(&file), &["would overwrite an input"]);
    }
    (0..2).for_each(|_| drop(succeed(&mut command(&unzipped.join("out.safetensors")))));
}

#[test]
fn size_1_in_a_dynamic_dimension_works_with_or_without_the_checks() {
    let inputs = inputs_of(DEMO, |inputs| {
        inputs[0].1 = TensorView::new(Dtype::I32, vec![1, 1], &[0; 4]).unwrap();
        inputs[1].1 = TensorView::new(Dtype::I32, vec![1], &[0; 4]).unwrap();
    });
    let command = || run(Command::new(AOTLOAD), DEMO, &inputs.path);
    let report = json(command().arg("--no-input-checks"));
    assert_eq!(report["outputs"][0]["shape"], serde_json::json!([1, 1, 768]));
    assert_eq!(json(&mut command())["outputs"], report["outputs"]);
}

#[test]
fn named_inputs_give_named_outputs_and_the_old_file_keeps_its_permissions() {
    use std::os::unix::fs::PermissionsExt;
    let threes = [3f32.to_le_bytes(); 20].concat();
    let view = |dtype: Dtype, shape: &[usize]| {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        TensorView::new(dtype, shape.into(), &threes[..len]).unwrap()
    };
    let shapes: [(_, &[usize]); 7] = [
        ("0", &[4, 4]),
        ("1", &[4, 4]),
        ("permuted", &[2, 2, 2]),
        ("fours.0", &[4]),
        ("fours.1", &[4]),
        ("short", &[1, 5]),
        ("long", &[2, 5]),
    ];
    let views = shapes.map(|(name, shape)| (name, view(Dtype::F32, shape))).into_iter();
    let views = views.chain([("pairs", view(Dtype::C64, &[2]))]);
    let inputs = scratch("in.safetensors", safetensors::serialize(views, None).unwrap());
    let outputs = inputs.path.with_file_name("out.safetensors");
    fs::write(&outputs, "").unwrap();
    fs::set_permissions(&outputs, fs::Permissions::from_mode(0o600)).unwrap();

    succeed(&mut run(Command::new(AOTLOAD), "artifacts/2.16-signatures.pt2", &inputs.path));
    let values = |name| Answers::from_file(&outputs).tensor(name).unwrap().to_f32_vec().unwrap();
    assert_eq!(
        ["squares", "again", "shifted"].map(values),
        [vec![9.0; 16], vec![9.0; 16], vec![6.0; 5]]
    );
    assert_eq!(fs::metadata(&outputs).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn only_a_crash_in_the_call_is_blamed_on_the_inputs() {
    // A kernel then jumps into the C library's data.
    let mut in_call = read(STATIC);
    replace(&mut in_call, "Sleef_expf8_u10\0", "environ\0........");
    let inputs = inputs_of(STATIC, |_| ());
    for (bytes, blames_inputs) in [(in_call, true), (defused(read(STATIC)), false)] {
        let broken = scratch("model.so", bytes);
        let mut command = run(Command::new(AOTLOAD), broken.path.to_str().unwrap(), &inputs.path);
        let output = command.arg("--no-input-checks").output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains("crashed"), "{message}");
        assert_eq!(message.contains("inputs"), blames_inputs, "{message}");
    }
}

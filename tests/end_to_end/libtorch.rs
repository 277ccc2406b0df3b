//! The libtorch backend: finding one, refusing one, and with PyTorch installed, running on it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use aotload::{Backend, ErrorKind, LoadOptions, Tensor};
use tempfile::TempDir;

use crate::against_torch::{assert_model_replays, exports};
use crate::answers::Answers;
use crate::command::{assert_refused, generate, inspect, json};
use crate::fixtures::{self, *};

const PACKAGE: &str = "lib/python3.12/site-packages/torch";

/// A Python environment whose torch has this version, and libraries that define nothing.
fn environment(version: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let torch = folder.path().join(PACKAGE);
    fs::create_dir_all(torch.join("lib")).unwrap();
    fs::write(torch.join("version.py"), format!("debug = False\n__version__ = '{version}'\n"))
        .unwrap();
    for library in ["libtorch_cpu.so", "libc10.so"] {
        fs::write(torch.join("lib").join(library), "not a library").unwrap();
    }
    folder
}

#[test]
fn without_one_the_refusal_names_the_version_and_what_it_is_needed_for() {
    let artifact = scratch("model.so", defused(read(CXX_ABI)));
    let phrases = ["needs libtorch 2.5 for its C++ interface: none was found", "--libtorch"];
    assert_refused(&mut generate(&artifact.path, ""), &phrases);
    assert_refused(
        &mut generate(&artifact.path, "--backend native"),
        &["the native backend lacks", "its C++ interface"],
    );
    assert_refused(
        &mut generate(&artifact.path, "--libtorch /absent"),
        &["/absent has no libtorch_cpu.so"],
    );
    assert_refused(
        &mut generate(&fixtures::path(BIASED), "--backend libtorch"),
        &["needs libtorch 2.16 or later: none"],
    );
    assert_refused(
        &mut generate(&fixtures::path(PAGED), "--backend libtorch"),
        &["only the native backend"],
    );
}

#[test]
fn it_is_found_by_flag_variable_or_environment_and_its_version_is_checked() {
    let (artifact, newer) =
        (scratch("model.so", defused(read(CXX_ABI))), environment("2.11.0+cu130"));
    let found =
        format!("found the libtorch 2.11.0+cu130 in {}/{PACKAGE}/lib", newer.path().display());
    let under = |path: &str| newer.path().join(path);
    for folder in ["", PACKAGE, "lib/python3.12/site-packages", &format!("{PACKAGE}/lib")] {
        assert_refused(generate(&artifact.path, "--libtorch").arg(under(folder)), &[&found]);
    }
    for (variable, folder) in
        [("AOTLOAD_LIBTORCH", ""), ("VIRTUAL_ENV", ""), ("CONDA_PREFIX", ""), ("PATH", "bin")]
    {
        assert_refused(generate(&artifact.path, "").env(variable, under(folder)), &[&found]);
    }
}

#[test]
fn the_cxx_interface_needs_its_own_version_and_the_c_one_that_or_later() {
    let is_accepted = |artifact: &str, version: &str| {
        let (torch, mut command) = (
            environment(version),
            inspect(&fixtures::path(artifact), "--backend libtorch --libtorch"),
        );
        !json(command.arg(torch.path()))["problems"].to_string().contains("found the libtorch")
    };
    let versions = ["2.4.1", "2.5.1+cpu", "2.6.0.dev20241002", "2.6.0", "2.8.0", "2.16.0", "3.0.0"];
    assert_eq!(
        versions.map(|it| is_accepted(CXX_ABI, it)),
        [false, true, true, false, false, false, false]
    );
    assert_eq!(
        versions.map(|it| is_accepted(APPENDED, it)),
        [false, false, false, false, true, true, true]
    );
}

/// The environment that has made the fresh exports.
pub fn torch_environment() -> PathBuf {
    let python =
        PathBuf::from(env::var_os("AOTLOAD_PYTHON").expect("tests/torch/run sets AOTLOAD_PYTHON"));
    python.ancestors().nth(2).unwrap().into()
}

fn with_torch() -> LoadOptions {
    LoadOptions::new().libtorch(torch_environment())
}

fn assert_replays_on_libtorch(options: LoadOptions, artifact: &Path) {
    let mut model = try_load(options, artifact).unwrap();
    assert_eq!(model.report().backend, Backend::Libtorch);
    assert_model_replays(&mut model, artifact, &Answers::of(artifact));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn it_runs_what_the_native_backend_runs() {
    let options = with_torch().backend(Backend::Libtorch).check_inputs(false);
    for name in ["f32-static.so", "f32-appended.pt2", "bf16.pt2", "operators.so"] {
        assert_replays_on_libtorch(options.clone(), &exports().join("small").join(name));
    }
    let weights = exports().join("weightless.weights.safetensors");
    assert_replays_on_libtorch(options.weights(weights), &exports().join("weightless.so"));
}

#[test]
#[ignore = "needs torch 2.5: tests/torch/oldest"]
fn an_export_of_the_oldest_torch_runs_on_its_own_libtorch() {
    let options = LoadOptions::new().libtorch(env::var_os("AOTLOAD_OLDEST_LIBTORCH").unwrap());
    assert_replays_on_libtorch(options.trust_inputs(true), &fixtures::path(CXX_ABI));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn a_frozen_export_runs_on_weights_that_stay_in_the_file() {
    let artifact = exports().join("frozen.pt2");
    assert_replays_on_libtorch(with_torch().backend(Backend::Libtorch), &artifact);
    for backend in [Backend::Native, Backend::Libtorch] {
        let copy = scratch("frozen.pt2", fs::read(&artifact).unwrap());
        let mut model = try_load(with_torch().backend(backend), &copy.path).unwrap();
        assert_model_replays(&mut model, &artifact, &Answers::of(&artifact));
        let [resident, private] = crate::library::mapped_kibibytes(&copy);
        assert!(resident * 1024 >= model.report().weight_bytes && private == 0);
    }
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn proxied_and_custom_operators_run_or_are_refused_by_name() {
    let artifact = exports().join("proxied.pt2");
    let error = try_load(with_torch(), &artifact).unwrap_err();
    assert!(
        matches!(error.kind(), ErrorKind::OperatorRefused { name, .. } if name == "fixture::mix"),
        "{error}"
    );

    let options = with_torch().operator_library(exports().join("libfixture.so"));
    let mut model = try_load(options, &artifact).unwrap();
    let error = model.run(&[Tensor::from_slice(&[2, 4], &[f32::NAN; 8]).unwrap()]).unwrap_err();
    assert!(error.to_string().contains("libtorch could not run fixture::mix"), "{error}");
    assert_model_replays(&mut model, &artifact, &Answers::of(&artifact));
}

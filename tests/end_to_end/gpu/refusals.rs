//! What keeps a CUDA artifact from running: each gets one clear error, before any weight moves.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs};

use super::*;
use crate::command::{assert_refused, json, succeed};
use crate::fixtures::{self, Scratch, library_of, read, scratch, zip};

/// The command, with none of this machine's own places for cuBLAS in sight.
fn isolated(simulator: &Simulator, artifact: &Path, flags: &str) -> Command {
    let mut command = generate(simulator, artifact, &format!("--prompt-ids 1 {flags}"));
    for name in ["AOTLOAD_CUBLAS", "CONDA_PREFIX", "HOME", "PYTHONPATH", "VIRTUAL_ENV"] {
        command.env_remove(name);
    }
    command.env("CUDA_HOME", "/nonexistent").env("PATH", "/bin");
    command
}

#[track_caller]
fn assert_refused_on(options: &str, artifact: &Path, flags: &str, phrases: &[&str]) {
    let simulator = Simulator::new(options);
    assert_refused(&mut isolated(&simulator, artifact, flags), &[phrases, &["help: "]].concat());
    let seen = simulator.report();
    seen.assert_clean();
    assert_eq!((seen.uploaded_bytes, seen.peak_allocated_bytes), (0, 0));
}

#[test]
fn no_driver() {
    let simulator = Simulator::new("--driver none");
    let phrases = ["no working CUDA driver was found", "libcuda.so.1"];
    assert_refused(&mut isolated(&simulator, &fixtures::path(PACKAGE), ""), &phrases);
}

#[test]
fn a_driver_that_is_too_old() {
    assert_refused_on("--driver 11.8", &fixtures::path(PACKAGE), "", &["only CUDA 11.8", "12.0"]);
}

#[test]
fn no_such_device() {
    let artifact = fixtures::path(PACKAGE);
    assert_refused_on("", &artifact, "--device cuda:2", &["no cuda:2", "shows 2 devices"]);
    assert_refused_on("--devices 0", &artifact, "", &["no cuda:0", "shows 0 devices"]);
}

#[test]
fn no_cublas_that_suits_the_driver() {
    let artifact = fixtures::path(PACKAGE);
    let phrase = "libcublas.so.13 or libcublas.so.12 was not found";
    assert_refused_on("--cublas none", &artifact, "", &[phrase]);
    assert_refused_on("--driver 12.4", &artifact, "", &["and libcublas.so.12 was not found"]);
}

#[test]
fn cublas_is_found_in_pips_folders_or_by_a_variable() {
    let library = env::current_exe().unwrap().with_file_name("libsimgpu.so");
    let prefix = tempfile::tempdir().unwrap();
    let folder = prefix.path().join("lib/python3.12/site-packages/nvidia/cublas/lib");
    fs::create_dir_all(&folder).unwrap();
    symlink(&library, folder.join("libcublas.so.12")).unwrap();
    let path = PathBuf::from(format!("{}/bin:/bin", prefix.path().display()));
    for (name, value) in
        [("VIRTUAL_ENV", prefix.path()), ("PATH", &path), ("AOTLOAD_CUBLAS", &library)]
    {
        let simulator = Simulator::new("--driver 12.6 --cublas none");
        let mut command = isolated(&simulator, &fixtures::path(PACKAGE), "--max-new-tokens 0");
        assert_eq!(json(command.env(name, value))["load"]["gpu"]["cublas_version"], "12.8");
    }
}

#[test]
fn the_wrong_kind_of_device() {
    let refused = |artifact, flags, phrase| {
        assert_refused(&mut command::generate(&fixtures::path(artifact), flags), &[phrase]);
    };
    refused(PACKAGE, "--device cpu", "compiled for CUDA, and cannot run on cpu");
    refused(fixtures::DEMO, "--device cuda", "compiled for the CPU, and cannot run on cuda:0");
}

#[test]
fn kernels_for_another_architecture() {
    for artifact in LANGUAGE_MODELS.map(fixtures::path) {
        let phrases = ["(sm_89, CUDA 13.0) refuses", "built for sm_90", "no kernel image"];
        assert_refused_on("--architecture 89", &artifact, "", &phrases);
    }
}

/// The `.so` in a new folder, and where its cubins now are.
fn moved_with_cubins() -> (Scratch, Vec<PathBuf>) {
    let moved = scratch("moved.so", read(STATIC));
    let files = fs::read_dir(fixtures::path("cuda")).unwrap().map(|entry| entry.unwrap().path());
    let cubins = files.filter(|path| path.extension().unwrap() == "cubin").map(|cubin| {
        let copy = moved.path.with_file_name(cubin.file_name().unwrap());
        fs::copy(&cubin, &copy).unwrap();
        copy
    });
    let cubins = cubins.collect();
    (moved, cubins)
}

#[test]
fn cubins_are_found_beside_a_moved_or_linked_artifact() {
    let ((moved, _), elsewhere) = (moved_with_cubins(), tempfile::tempdir().unwrap());
    let link = elsewhere.path().join("link.so");
    symlink(&moved.path, &link).unwrap();
    for artifact in [&moved.path, &link] {
        succeed(&mut isolated(&Simulator::new("--kernels skip"), artifact, "--max-new-tokens 1"));
    }
}

#[test]
fn cubins_that_are_missing_or_cut_short() {
    let (moved, cubins) = moved_with_cubins();
    let (name, bytes) =
        (cubins[0].file_name().unwrap().to_str().unwrap(), fs::read(&cubins[0]).unwrap());
    for len in [0, 40, bytes.len() / 2, bytes.len() - 1] {
        fs::write(&cubins[0], &bytes[..len]).unwrap();
        assert_refused_on("", &moved.path, "", &[name, "not a whole cubin"]);
    }
    fs::remove_file(&cubins[0]).unwrap();
    assert_refused_on("", &moved.path, "", &["lacks 1 of its GPU kernels", name]);

    let members = [("data/aotinductor/model/m.so", &library_of(PACKAGE)[..])];
    let package = scratch("bare.pt2", zip(&members, ::zip::CompressionMethod::Stored));
    assert_refused_on("", &package.path, "", &["lacks 12 of its GPU kernels"]);
}

#[test]
fn a_driver_that_cannot_compile_runs_only_what_needs_none_of_our_kernels() {
    assert_refused_on(
        "--compiler none",
        &fixtures::path(PAGED),
        "",
        &["cannot compile", "libtorch"],
    );
    simgpu::harness::inside("--compiler none", || {
        let artifact = fixtures::path(ONLY_CUBLAS);
        let answers = crate::answers::Answers::of(&artifact);
        crate::against_torch::assert_model_replays(
            &mut fixtures::load(&artifact),
            &artifact,
            &answers,
        );
    });
}

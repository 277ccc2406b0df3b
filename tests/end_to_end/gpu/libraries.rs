//! Finding NVIDIA's libraries among the stubs and other versions that a machine may also have.

use std::path::PathBuf;
use std::{env, fs};

use super::*;
use crate::command::{assert_refused, json};
use crate::fixtures;

const LOAD: &str = "--prompt-ids 1 --max-new-tokens 0";

/// A shared library of one line of C, whose soname is `soname`.
fn compile(path: &Path, soname: &str, source: &str, needed: &[PathBuf]) {
    fs::create_dir_all(path.with_file_name("")).unwrap();
    fs::write(path.with_extension("c"), source).unwrap();
    let mut gcc = Command::new("gcc");
    gcc.args(["-shared", "-fPIC", "-Wl,--no-as-needed,--enable-new-dtags,-rpath,$ORIGIN", "-o"]);
    gcc.arg(path).arg(format!("-Wl,-soname,{soname}")).arg(path.with_extension("c")).args(needed);
    assert!(gcc.status().unwrap().success());
}

fn stub(path: &Path) {
    compile(path, "libcuda.so.1", "int cuDriverGetVersion(int* version) { return 34; }", &[]);
}

/// A cuBLASLt that calls itself 13.`minor`.
fn lt(folder: &Path, minor: u32) -> PathBuf {
    let (name, version) = ("libcublasLt.so.13", format!("(int[]){{13, {minor}, 0}}[which]"));
    let source =
        format!("int cublasLtGetProperty(int which, int* it) {{ *it = {version}; return 0; }}");
    compile(&folder.join(name), name, &source, &[]);
    folder.join(name)
}

/// The simulator's cuBLAS 13.0, as a library that needs a cuBLASLt, with that beside it.
fn cublas(folder: &Path) -> PathBuf {
    let (name, simulator) =
        ("libcublas.so.13", env::current_exe().unwrap().with_file_name("libsimgpu.so"));
    compile(&folder.join(name), name, "", &[lt(folder, 0), simulator]);
    folder.join(name)
}

#[test]
fn a_toolkits_stub_on_the_path_does_not_hide_the_driver() {
    let (stubs, simulator) = (tempfile::tempdir().unwrap(), Simulator::new(""));
    stub(&stubs.path().join("libcuda.so"));
    let mut command = generate(&simulator, &fixtures::path(PACKAGE), LOAD);
    let report = json(command.env("LD_LIBRARY_PATH", stubs.path()));
    assert_eq!(report["load"]["gpu"]["cuda_version"], "13.0");
}

#[test]
fn a_stub_that_has_the_drivers_own_name_is_called_one() {
    let stubs = tempfile::tempdir().unwrap();
    stub(&stubs.path().join("libcuda.so.1"));
    let mut command = command::generate(&fixtures::path(PACKAGE), LOAD);
    assert_refused(command.env("LD_LIBRARY_PATH", stubs.path()), &["stub", "LD_LIBRARY_PATH"]);
}

#[test]
fn cublas_gets_its_own_cublaslt_or_is_refused() {
    let (root, simulator) = (tempfile::tempdir().unwrap(), Simulator::new(""));
    let (own, other) = (root.path().join("own"), root.path().join("other"));
    let (library, strangers) = (cublas(&own), lt(&other, 1));
    let command = || {
        let mut command = generate(&simulator, &fixtures::path(PACKAGE), LOAD);
        command.env("AOTLOAD_CUBLAS", &library).env("LD_LIBRARY_PATH", &other);
        command
    };
    assert_eq!(json(&mut command())["load"]["gpu"]["cublas_version"], "13.0");
    let phrase = "is version 13.0.0, and is linked to cuBLASLt 13.1.0";
    assert_refused(command().env("LD_PRELOAD", strangers), &[phrase]);
}

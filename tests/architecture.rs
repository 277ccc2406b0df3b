//! Which crate may import which, as `docs/architecture.md` draws it, and that no modules form a cycle.

mod module_graph;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// By their folders. Benchmarks, fuzz targets and the simulator are no part of the product.
const MAY_IMPORT: [(&str, &[&str]); 14] = [
    ("cli", &["cli/server", "loader/engine", "loader/text", "loader"]),
    ("cli/server", &["loader/engine", "loader/text", "loader"]),
    ("loader/python", &["loader/bindings", "loader/engine", "loader"]),
    ("loader/c", &["loader/bindings", "loader/engine", "loader"]),
    ("loader/bindings", &["loader/engine", "loader"]),
    ("loader/engine", &["loader/text", "loader"]),
    ("loader/text", &[]),
    ("loader", &["abi"]),
    ("abi", &["abi/ops", "abi/tensor", "abi/cuda", "abi/team"]),
    ("abi/ops", &["abi/tensor", "abi/kernels", "abi/cuda"]),
    ("abi/tensor", &["abi/cuda"]),
    ("abi/cuda", &[]),
    ("abi/team", &["abi/kernels"]),
    ("abi/kernels", &[]),
];

/// Each folder, and the names in its own crate that lie above it.
const MAY_NOT_NAME: [(&str, &[&str]); 3] = [
    ("cli/server/src/worker", &["Server", "Settings"]),
    ("cli/server/src/models", &["Server", "Settings"]),
    ("loader/src/plan", &["place"]),
];

/// What each crate depends on outside its tests: ours by their folders, and others by name.
fn dependencies() -> BTreeMap<String, BTreeSet<String>> {
    let root = Path::new(ROOT).canonicalize().unwrap();
    let arguments = ["metadata", "--format-version=1", "--no-deps", "--offline"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(&root).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let folder = |path: &Path| path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
    let name = |dependency: &Value| match dependency["path"].as_str() {
        Some(path) => folder(path.as_ref()),
        None => format!("crate {}", dependency["name"].as_str().unwrap()),
    };
    let entry = |package: &Value| {
        let manifest = Path::new(package["manifest_path"].as_str().unwrap());
        let used =
            package["dependencies"].as_array().unwrap().iter().filter(|it| it["kind"] != "dev");
        (folder(manifest.parent().unwrap()), used.map(name).collect())
    };
    metadata["packages"].as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn each_crate_imports_only_those_below_it() {
    let (mut found, allowed) = (dependencies(), BTreeMap::from(MAY_IMPORT));
    found.retain(|folder, _| !["benches", "loader/fuzz", "tests/simgpu"].contains(&&**folder));
    assert!(found.keys().eq(allowed.keys()), "list each crate: {:?}", found.keys());
    for (folder, imports) in &found {
        for import in imports.iter().filter(|it| !it.starts_with("crate ")) {
            assert!(allowed[&**folder].contains(&&**import), "{folder} imports {import}");
        }
        if !folder.starts_with("cli") {
            let of_a_command = ["crate clap", "crate anyhow"];
            assert!(!of_a_command.iter().any(|it| imports.contains(*it)), "{folder} is a library");
        }
    }
}

/// The words of each path that starts with `crate` or `super`.
fn names_used_in(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|it| names_used_in(&it.unwrap().path()))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]").next().unwrap();
    let rests = ["crate::", "super::"].into_iter().flat_map(|start| code.split(start).skip(1));
    let paths = rests.map(|rest| rest.split([';', '(', ')']).next().unwrap());
    paths
        .flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'))
        .map(String::from)
        .collect()
}

#[test]
fn no_module_names_one_that_is_built_on_it() {
    for (path, above) in MAY_NOT_NAME {
        let used = names_used_in(&Path::new(ROOT).join(path));
        for name in above {
            assert!(!used.contains(*name), "{path} uses {name}");
        }
    }
}

#[test]
fn no_modules_import_each_other() {
    let cycles = MAY_IMPORT.iter().flat_map(|(folder, _)| {
        let cycles = module_graph::cycles(&Path::new(ROOT).join(folder).join("src"));
        cycles.into_iter().map(move |cycle| format!("{folder}: {cycle}"))
    });
    assert_eq!(Vec::from_iter(cycles), [""; 0]);
}

#[test]
fn a_cycle_is_found_through_exports_and_folders() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("b")).unwrap();
    for (name, text) in [
        ("lib.rs", "pub use a::A;"),
        ("a.rs", "use crate::{b::{inner::B}, c};"),
        ("b/mod.rs", ""),
        ("b/inner.rs", "fn f() { crate::A::new(); }"),
        ("c.rs", "#[cfg(test)] mod tests { use crate::A; }"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    assert_eq!(module_graph::cycles(folder.path()), ["a uses b", "b uses a"]);
}

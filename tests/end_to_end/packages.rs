//! Every way in which a model can be packed, and the limits on packages.

use std::fs;
use std::path::Path;

use aotload::{ErrorKind, LoadOptions};
use zip::CompressionMethod::{Deflated, Stored};
use zip::write::SimpleFileOptions;

use crate::against_torch::{assert_model_replays, assert_replays};
use crate::answers::Answers;
use crate::command::{assert_refused, generate, json, succeed};
use crate::fixtures::{self, *};

const LIBRARY: &str = "data/aotinductor/model/m.so";

fn assert_is(original: &str, repacked: &Path) {
    assert_replays(repacked, &Answers::of(&fixtures::path(original)), 2);
}

fn refusal(bytes: impl AsRef<[u8]>) -> aotload::Error {
    try_load(LoadOptions::new(), &scratch("model.pt2", bytes).path).unwrap_err()
}

pub fn unzip(package: &str, folder: &Path) {
    for (name, bytes) in members_of(package) {
        fs::create_dir_all(folder.join(&name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), bytes).unwrap();
    }
}

#[test]
fn a_blob_is_mapped_from_the_package_or_from_beside_the_library() {
    assert_is(BLOB, &fixtures::path(BLOB));
    let members = members_of(BLOB);
    let (name, blob) = members.iter().find(|(name, _)| name.ends_with(".blob")).unwrap();
    for name in [name.rsplit('/').next().unwrap(), "renamed_weights.blob"] {
        let library = scratch("renamed.so", library_of(BLOB));
        fs::write(library.path.with_file_name(name), blob).unwrap();
        assert_is(BLOB, &library.path);
        fs::write(library.path.with_file_name(name), &blob[1..]).unwrap();
        let error = try_load(LoadOptions::new(), &library.path).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Damaged(_)), "{error}");
    }
}

#[test]
fn an_unzipped_package_loads_from_any_folder_on_the_way_to_its_model() {
    for package in [BLOB, MISALIGNED] {
        let top = tempfile::tempdir().unwrap();
        unzip(package, top.path());
        let (library, _) =
            members_of(package).into_iter().find(|it| it.0.ends_with(".so")).unwrap();
        let library = top.path().join(library);
        for path in library.ancestors().take_while(|path| path.starts_with(top.path())) {
            assert_is(package, path);
        }
    }
}

#[test]
fn one_of_several_models_is_chosen_by_name() {
    let (one, two) = (read(STATIC), read(BIASED));
    let members =
        [("x/data/aotinductor/one/m.so", &one[..]), ("x/data/aotinductor/two/m.so", &two)];
    let package = scratch("both.pt2", zip(&members, Stored));
    for (name, original) in [("one", STATIC), ("two", BIASED)] {
        let mut model =
            try_load(LoadOptions::new().model(name).check_inputs(false), &package.path).unwrap();
        assert_model_replays(&mut model, &package.path, &Answers::of(&fixtures::path(original)));
    }
    assert_refused(&mut generate(&package.path, ""), &["chosen: one, two", "--model"]);
    for command in ["generate", "inspect", "chat"] {
        assert_refused(
            &mut crate::command::aotload(command, &package.path, "--model smol"),
            &["has no model called 'smol', only 'one', 'two'", "--model"],
        );
    }
    assert_refused(&mut generate(&fixtures::path(STATIC), "--model one"), &["bare library"]);
}

#[test]
fn zip64_is_read() {
    let mut members = members_of(DYNAMIC);
    members.extend((0..70_000).map(|number| (format!("extra/{number}"), Vec::new())));
    let options = SimpleFileOptions::default().compression_method(Stored).large_file(true);
    assert_is(DYNAMIC, &scratch("wide.pt2", zip_with(&members, options)).path);
}

#[test]
fn a_compressed_package_runs_and_says_what_it_costs() {
    let deflated = SimpleFileOptions::default().compression_method(Deflated);
    assert_is(BLOB, &scratch("blob.pt2", zip_with(&members_of(BLOB), deflated)).path);
    let package = scratch("model.pt2", zip_with(&members_of(DYNAMIC), deflated));
    assert_is(DYNAMIC, &package.path);
    let command = || generate(&package.path, "--prompt-ids 1 --max-new-tokens 1");
    assert_eq!(json(&mut command())["load"]["inflated_bytes"], library_of(DYNAMIC).len());
    assert!(succeed(&mut command()).1.contains("the package is compressed, so each load inflates"));
    assert_refused(command().env("TMPDIR", "/absent"), &["cannot be put in /absent", "TMPDIR"]);
}

#[test]
fn a_compressed_member_must_be_what_the_directory_says() {
    let package = zip(&[(LIBRARY, &read(STATIC))], Deflated);
    let entry = package.windows(4).rposition(|it| it == b"PK\x01\x02").unwrap();
    let len = read(STATIC).len() as u32;
    // Its checksum, and then its length.
    for (field, value) in [(16, 1), (24, len - 1), (24, len + 1), (24, 4_000_000_000)] {
        let mut package = package.clone();
        package[entry + field..][..4].copy_from_slice(&u32::to_le_bytes(value));
        let error = refusal(package);
        assert!(matches!(error.kind(), ErrorKind::Damaged(_)), "{error}");
    }
}

#[test]
fn no_name_in_a_package_becomes_a_path() {
    let outside = tempfile::tempdir().unwrap();
    let escape = format!("{}/{LIBRARY}", outside.path().display());
    for name in [escape.clone(), format!("{}{escape}", "../".repeat(20))] {
        assert_is(STATIC, &scratch("model.pt2", zip(&[(&name, &read(STATIC))], Deflated)).path);
    }
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
}

#[test]
fn what_is_over_a_limit_is_refused() {
    let library = read(STATIC);
    let with_metadata = |json: &[u8]| {
        zip(&[(LIBRARY, &library), ("data/aotinductor/model/m_metadata.json", json)], Deflated)
    };
    let many = Vec::from_iter((0..100_001).map(|number| (number.to_string(), "")));
    let nested = format!("{{\"a\":{}{}}}", "[".repeat(200), "]".repeat(200));
    for (package, phrase) in [
        (
            zip_with(&many, SimpleFileOptions::default().compression_method(Stored)),
            "more than 100000 members",
        ),
        (with_metadata(&vec![b' '; (16 << 20) + 1]), "takes more than 16.0 MiB"),
        (with_metadata(nested.as_bytes()), "recursion limit"),
    ] {
        let error = refusal(package).to_string();
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn a_large_file_is_not_searched_for_a_directory_that_it_lacks() {
    use std::os::unix::fs::FileExt;
    let whole = read(DYNAMIC);
    let package = scratch("model.pt2", &whole[..1000]);
    let file = fs::File::options().write(true).open(&package.path).unwrap();
    // A terabyte of holes, which would take minutes to read.
    file.set_len(1 << 40).unwrap();
    for (tail, phrase) in
        [(&[][..], "ends before its directory"), (&whole[whole.len() - 22..], "damaged")]
    {
        file.write_all_at(tail, 1 << 40).unwrap();
        let error = try_load(LoadOptions::new(), &package.path).unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
    }
}

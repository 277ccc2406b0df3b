//! Packages as `aotload export` wrote them. Every later release must run these very files.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use zip::CompressionMethod::{Deflated, Stored};
use zip::write::SimpleFileOptions;

use crate::answers::Answers;
use crate::command::{self, aotload, assert_refused, generate, prompt_ids, succeed, tokens};
use crate::fixtures::{self, *};

#[test]
fn they_give_transformers_tokens_in_chunks_of_any_size() {
    for artifact in [EXPORTED, PAGED, WITH_MANIFEST].map(fixtures::path) {
        let answers = Answers::of(&artifact);
        let (prompt, greedy) = (prompt_ids(&answers.tokens("prompt")), answers.tokens("greedy"));
        for chunk in [1, 7, 128] {
            // Their generation_config.json asks for no sampling.
            let flags =
                format!("{prompt} --max-new-tokens {} --prefill-chunk {chunk}", greedy.len());
            assert_eq!(tokens(&command::json(&mut generate(&artifact, &flags))), greedy);
        }
    }
}

#[test]
fn one_with_a_state_and_four_bit_floats_gives_transformers_tokens() {
    let (artifact, answers) = fixtures::stored("format-2-state-fp4");
    let [prompt, greedy] = ["prompt", "greedy"]
        .map(|it| serde_json::from_value::<Vec<i32>>(answers[it].clone()).unwrap());
    let flags = format!("{} --max-new-tokens {} --ignore-eos", prompt_ids(&prompt), greedy.len());
    assert_eq!(tokens(&command::json(&mut generate(&artifact, &flags))), greedy);
}

/// With another manifest, or with none.
fn with_manifest(edit: impl Fn(Value) -> Option<Value>) -> Scratch {
    let mut members = members_of(WITH_MANIFEST);
    let at = members.iter().position(|it| it.0.ends_with("aotload_manifest.json")).unwrap();
    let (name, bytes) = members.remove(at);
    members.extend(
        edit(serde_json::from_slice(&bytes).unwrap()).map(|it| (name, it.to_string().into())),
    );
    scratch("m.pt2", zip_with(&members, SimpleFileOptions::default().compression_method(Stored)))
}

fn with_field(name: &str, value: Value) -> Scratch {
    with_manifest(|mut manifest| {
        manifest[name] = value.clone();
        Some(manifest)
    })
}

#[test]
fn a_packed_embedding_is_a_lookup_table_unless_it_gives_the_logits_too() {
    let tables = |path: &Path| {
        let model = load(path);
        Vec::from_iter(
            model
                .constants()
                .iter()
                .filter(|it| it.is_lookup_table())
                .map(|it| it.name().to_owned()),
        )
    };
    assert_eq!(tables(&fixtures::path(WITH_MANIFEST)), ["embed_tokens.weight"]);
    assert_eq!(tables(&with_manifest(|_| None).path), ["embed_tokens.weight"]);
    assert_eq!(tables(&fixtures::path(PAGED)), [""; 0]);
    // The manifest's word counts, and not the name.
    let swapped = json!({"embed_tokens.weight": "something later", "lm_head.weight": "table"});
    assert_eq!(tables(&with_field("weights", swapped).path), ["lm_head.weight"]);
}

#[test]
fn a_manifest_that_is_later_or_wrong_is_refused() {
    for (name, value, phrase) in [
        ("version", json!(2), "install a later aotload"),
        ("task", json!("transcribe"), "install a later aotload"),
        ("inputs", json!(["tokens", "images"]), "install a later aotload"),
        ("inputs", json!(["tokens"]), "names 1 of 6 inputs"),
        ("context", json!(0), "context is 0"),
        ("states", json!([]), "one KV cache"),
    ] {
        assert_refused(&mut generate(&with_field(name, value).path, ""), &[phrase]);
    }
    succeed(&mut generate(&with_field("new", json!(1)).path, "--max-new-tokens 1"));
}

#[test]
fn it_brings_its_tokenizer_also_when_zipped_again_or_unzipped() {
    let text =
        |artifact| succeed(&mut generate(artifact, "--prompt Once --seed 1 --max-new-tokens 9")).0;
    let zipped =
        zip_with(&members_of(EXPORTED), SimpleFileOptions::default().compression_method(Deflated));
    let (original, package) = (fixtures::path(EXPORTED), scratch("model.pt2", zipped));
    let folder = package.path.with_extension("");
    zip::ZipArchive::new(fs::File::open(&package.path).unwrap()).unwrap().extract(&folder).unwrap();
    assert_eq!([text(&package.path), text(&folder)], [text(&original), text(&original)]);
}

#[test]
fn a_later_format_is_refused() {
    let mut members = members_of(EXPORTED);
    for (_, bytes) in members.iter_mut().filter(|it| it.0.ends_with("wrapper_metadata.json")) {
        replace(bytes, r#""aotload.format_version": "1""#, r#""aotload.format_version": "3""#);
    }
    let bytes = zip_with(&members, SimpleFileOptions::default().compression_method(Stored));
    assert_refused(
        &mut generate(&scratch("m.pt2", bytes).path, ""),
        &["format 3", "install a later aotload"],
    );
}

#[test]
fn an_export_is_refused_before_python_starts_if_it_cannot_work() {
    for (flags, phrase) in [
        ("-o model.so", "must end in .pt2"),
        ("-o /absent/model.pt2", "does not exist"),
        ("-o model.pt2 --format 1", "aoti_compile_and_package"),
        ("-o model.pt2 --python /absent/python", "has no PyTorch"),
    ] {
        assert_refused(&mut aotload("export", "a/b".as_ref(), flags), &[phrase]);
    }
}

//! A package as `aotload export` wrote it in format 1. Every later release must run this very file.

use std::fs;

use zip::CompressionMethod::{Deflated, Stored};
use zip::write::SimpleFileOptions;

use crate::answers::Answers;
use crate::command::{self, aotload, assert_refused, generate, prompt_ids, succeed, tokens};
use crate::fixtures::{self, *};

#[test]
fn it_gives_transformers_tokens_in_chunks_of_any_size() {
    let (artifact, answers) = (fixtures::path(EXPORTED), Answers::of(&fixtures::path(EXPORTED)));
    let (prompt, greedy) = (prompt_ids(&answers.tokens("prompt")), answers.tokens("greedy"));
    for chunk in [1, 7, 128] {
        let flags = format!(
            "{prompt} --temperature 0 --max-new-tokens {} --prefill-chunk {chunk}",
            greedy.len()
        );
        assert_eq!(tokens(&command::json(&mut generate(&artifact, &flags))), greedy);
    }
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
        ("-o model.pt2 --device cuda --quantize int8", "is for the CPU"),
        ("-o model.pt2 --python /absent/python", "has no PyTorch"),
    ] {
        assert_refused(&mut aotload("export", "a/b".as_ref(), flags), &[phrase]);
    }
}

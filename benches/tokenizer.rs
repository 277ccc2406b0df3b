//! Reading a `tokenizer.json` and encoding with it: our reader of byte-pair models, and the library's.
//!
//! `AOTLOAD_BENCH_TOKENIZER` names a real one. The demo's is too small to tell much.

use std::env;
use std::path::PathBuf;

use aotload_text::{Tokenizer, TokenizerFiles};
use criterion::{BatchSize, Criterion};

fn main() {
    let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/demo/tokenizer.json");
    let path = PathBuf::from(env::var_os("AOTLOAD_BENCH_TOKENIZER").unwrap_or(demo.into()));
    let read_ours = || Tokenizer::new(TokenizerFiles::read(&path).unwrap()).unwrap();
    let read_theirs = || tokenizers::Tokenizer::from_file(&path).unwrap();
    let (ours, theirs, text) = (read_ours(), read_theirs(), include_str!("../README.md"));
    assert_eq!(ours.encode(text).unwrap(), theirs.encode_fast(text, true).unwrap().get_ids());

    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    // Batched, so that freeing a tokenizer is not timed.
    let each = BatchSize::PerIteration;
    criterion
        .bench_function("read/ours", |it| it.iter_batched(|| (), |()| read_ours(), each))
        .bench_function("read/library", |it| it.iter_batched(|| (), |()| read_theirs(), each))
        .bench_function("encode/ours", |it| it.iter(|| ours.encode(text)))
        .bench_function("encode/library", |it| it.iter(|| theirs.encode_fast(text, true)))
        .final_summary();
}

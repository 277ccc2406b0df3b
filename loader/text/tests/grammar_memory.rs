//! A grammar takes no more memory than it says, by the allocator's count.

#![cfg(feature = "constraints")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use aotload_text::{AnswerFormat, Content, Tokenizer, TokenizerFiles};
use serde_json::{Value, json};

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), SeqCst) + layout.size(), SeqCst);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

fn object(count: usize, property: impl Fn(usize) -> Value) -> Value {
    let names = Vec::from_iter((0..count).map(|at| format!("field_{at}")));
    let fields = Value::from_iter(names.iter().zip((0..).map(property)));
    json!({"type": "object", "properties": fields, "required": names})
}

fn formats() -> Vec<Content> {
    let words = |count| Vec::from_iter((0..count).map(|at| format!("word {at}")));
    let string = |pattern: String| json!({"type": "string", "pattern": pattern});
    let mut optional = object(300, |_| json!({"type": "boolean"}));
    optional["required"] = json!([]);
    let (large, copy) = (json!({"const": "a".repeat(5000)}), json!({"$ref": "#/$defs/large"}));
    let options = Value::from_iter((0..40).map(|at| json!({"required": [at.to_string()]})));
    let mut copies = object(30, |_| json!({"allOf": [copy, {"type": "object"}]}));
    copies["$defs"] = json!({"large": object(30, |_| json!({}))});
    let schemas = [
        json!({"type": "object"}),
        optional,
        copies,
        object(500, |_| json!({"type": "string"})),
        object(200, |at| json!({"type": "array", "maxItems": 1000 * at})),
        object(
            200,
            |at| json!({"type": "number", "minimum": -1.25 * at as f64, "maximum": 987_654 + at}),
        ),
        object(
            50,
            |at| json!({"type": "string", "format": (["uri", "email"][at % 2]), "maxLength": 50 + at}),
        ),
        json!({"type": "number", "minimum": -1e100, "maximum": 1e100}),
        json!({"enum": words(2000)}),
        json!({"enum": Value::from_iter(0..1000)}),
        json!({"const": "ab".repeat(20_000)}),
        json!({"properties": {"a": large}, "anyOf": options}),
        string(r"\p{L}".repeat(200)),
        string(r"\w\d\s".repeat(1000)),
        string("[ab]*a[ab]{40}".into()),
    ];
    let patterns = [
        r"\w".repeat(500),
        r"\d".repeat(3000),
        r"\S.".repeat(2000),
        r"(?i)[a-\u{ffff}]".repeat(30),
        "(a|b)?c".repeat(1000),
        "[ab]*a[ab]{400}".into(),
        r"(\w{1,9} ){500}".into(),
    ];
    let others = patterns.map(Content::Regex).into_iter().chain([Content::Choice(words(2000))]);
    schemas.map(Content::Json).into_iter().chain(others).collect()
}

#[test]
fn compiling_and_following_a_grammar_take_no_more_than_it_says() {
    let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/demo");
    let tokenizer = Tokenizer::new(TokenizerFiles::read(demo.as_ref()).unwrap()).unwrap();
    let mut overruns = Vec::new();
    for (case, content) in formats().into_iter().enumerate() {
        let format = AnswerFormat { content: Some(content), ..AnswerFormat::default() };
        let (said, before) = (format.constraint_bytes().unwrap(), HELD.load(SeqCst));
        PEAK.store(before, SeqCst);
        let constraint = format.constraint(&tokenizer).ok().flatten();
        let (peak, mut grown, mut tokens) = (PEAK.load(SeqCst) - before, 0, Vec::new());
        let mut constraints = Vec::from_iter(constraint);
        while let ([constraint], ..150) = (&mut constraints[..], tokens.len()) {
            let mut logits = vec![0.0; tokenizer.size()];
            let Ok(more) = constraint.apply(&tokens, &mut logits) else { break };
            grown += more;
            let allowed = Vec::from_iter((2..logits.len()).filter(|&it| logits[it] == 0.0));
            let Some(next) = allowed.get(tokens.len().pow(3) / 7 % allowed.len().max(1)) else {
                break;
            };
            tokens.push(*next as u32);
        }
        let held = HELD.load(SeqCst).saturating_sub(before);
        eprintln!(
            "case {case}: peak {peak} of {said}, and then {held} after {} tokens and {grown} more",
            tokens.len()
        );
        overruns.extend((peak > said || held > said + grown).then_some(case));
    }
    assert_eq!(overruns, [0; 0]);
}

//! Estimates the memory that llguidance takes for a grammar, before it takes any. The figures are
//! above the peaks that `tests/grammar_memory.rs` finds.

use serde_json::Value;

use super::schema::{WITH_NAMED_SCHEMAS, WITH_SCHEMAS};

pub(super) const GRAMMAR_BYTES: f64 = 700e3;
const SCHEMA_BYTES: f64 = 12e3;
const LITERAL_BYTES: f64 = 1e3;
const BYTES_PER_LITERAL_BYTE: f64 = 100.0;
const BYTES_PER_PATTERN_BYTE: f64 = 600.0;
/// A class such as `\w` or `\p{L}` has hundreds of ranges, and so has one whose case is folded.
const CLASS_BYTES: f64 = 40e3;
/// For each digit of a bound on a count of items, and of any other bound.
const COUNT_DIGIT_BYTES: f64 = 40e3;
const DIGIT_BYTES: f64 = 4e3;
/// llguidance refuses to merge schemas that lie deeper.
const MOST_DEPTH: usize = 128;
/// More would be past any limit.
const MOST_VISITS: usize = 200_000;

pub(super) fn of_literal(text: &str) -> f64 {
    LITERAL_BYTES + text.len() as f64 * BYTES_PER_LITERAL_BYTE
}

/// In a schema's pattern, `\w` is ASCII.
pub(super) fn of_pattern(pattern: &str, is_in_schema: bool) -> f64 {
    let wide: &[_] = if is_in_schema { &[r"\p", r"\P"] } else { &[r"\p", r"\P", r"\w", r"\W"] };
    let has_flag =
        |rest: &str| rest.chars().take_while(char::is_ascii_alphabetic).any(|it| it == 'i');
    let folded = pattern.split("(?").skip(1).any(has_flag).then_some(&"[");
    let classes: usize = wide.iter().chain(folded).map(|it| pattern.matches(it).count()).sum();
    pattern.len() as f64 * BYTES_PER_PATTERN_BYTE + classes as f64 * CLASS_BYTES
}

pub(super) fn of_schema(root: &Value) -> f64 {
    Estimator { root, open: Vec::new(), visits: 0 }.expansion(root, false).bytes
}

/// A schema as llguidance has it: a list of alternatives.
#[derive(Clone, Copy)]
struct Expansion {
    alternatives: f64,
    bytes: f64,
}

impl Expansion {
    const NOTHING: Self = Self { alternatives: 0.0, bytes: 0.0 };

    fn single(bytes: f64) -> Self {
        Self { alternatives: 1.0, bytes }
    }

    fn or(self, other: Self) -> Self {
        Self {
            alternatives: self.alternatives + other.alternatives,
            bytes: self.bytes + other.bytes,
        }
    }

    /// Each alternative of one is merged with a copy of each of the other.
    fn and(self, other: Self) -> Self {
        let bytes = self.bytes * other.alternatives + other.bytes * self.alternatives;
        Self { alternatives: self.alternatives * other.alternatives, bytes }
    }
}

struct Estimator<'a> {
    root: &'a Value,
    /// The references that are being followed.
    open: Vec<&'a str>,
    visits: usize,
}

impl<'a> Estimator<'a> {
    /// A reference is copied only where it `is_merged` with another schema.
    fn expansion(&mut self, schema: &'a Value, is_merged: bool) -> Expansion {
        self.visits += 1;
        if self.visits > MOST_VISITS {
            return Expansion::single(f64::INFINITY);
        }
        let list = |keyword| schema[keyword].as_array().map_or(&[][..], Vec::as_slice);
        let (own, definitions) = self.own_bytes(schema, is_merged);
        let others = ["$ref", "anyOf", "oneOf", "enum", "const"].map(|it| !schema[it].is_null());
        let parts = list("allOf").len() + others.into_iter().filter(|&it| it).count();
        let is_merged = is_merged || parts + usize::from(own > 0.0) > 1;

        let mut whole = Expansion::single(own);
        for part in list("allOf") {
            whole = whole.and(self.expansion(part, is_merged));
        }
        for options in [list("anyOf"), list("oneOf")].into_iter().filter(|it| !it.is_empty()) {
            let options = options.iter().map(|it| self.expansion(it, is_merged));
            whole = whole.and(options.fold(Expansion::NOTHING, Expansion::or));
        }
        let values = list("enum").iter().chain(schema.get("const"));
        if let Some(values) = values.map(|it| Expansion::single(of_value(it))).reduce(Expansion::or)
        {
            whole = whole.and(values);
        }
        if let Some(reference) = schema["$ref"].as_str().filter(|_| is_merged)
            && let Some(target) = self.root.pointer(reference.trim_start_matches('#'))
            && !self.open.contains(&reference)
            && self.open.len() < MOST_DEPTH
        {
            self.open.push(reference);
            whole = whole.and(self.expansion(target, true));
            self.open.pop();
        }
        Expansion { bytes: whole.bytes + SCHEMA_BYTES + definitions, ..whole }
    }

    /// Of the keywords that do not list alternatives, and of the definitions.
    fn own_bytes(&mut self, schema: &'a Value, is_merged: bool) -> (f64, f64) {
        let (mut own, mut definitions) = (0.0, 0.0);
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let mut bytes_of = |schema| self.expansion(schema, false).bytes;
            match (&**keyword, value) {
                ("allOf" | "anyOf" | "oneOf", _) => {}
                ("$defs" | "definitions", Value::Object(named)) if !is_merged => {
                    definitions += named.values().map(bytes_of).sum::<f64>();
                }
                ("$defs" | "definitions", _) => {}
                (_, Value::Object(named)) if WITH_NAMED_SCHEMAS.contains(&&**keyword) => {
                    let is_pattern = keyword == "patternProperties";
                    for (name, schema) in named {
                        own += if is_pattern { of_pattern(name, true) } else { of_literal(name) };
                        own += bytes_of(schema);
                    }
                }
                (_, Value::Array(several)) if WITH_SCHEMAS.contains(&&**keyword) => {
                    own += several.iter().map(bytes_of).sum::<f64>();
                }
                _ if WITH_SCHEMAS.contains(&&**keyword) => own += bytes_of(value),
                ("pattern", Value::String(pattern)) => own += of_pattern(pattern, true),
                ("format", _) => own += CLASS_BYTES,
                ("required", Value::Array(names)) => {
                    let unlisted = |name: &&str| schema["properties"][name].is_null();
                    let names = names.iter().filter_map(Value::as_str).filter(unlisted);
                    own += names.map(|it| SCHEMA_BYTES + of_literal(it)).sum::<f64>();
                }
                ("default", _) => {}
                (_, Value::Number(bound)) => {
                    let digits = bound.as_f64().unwrap_or(0.0).to_string().len() as f64;
                    let is_count = keyword.ends_with("Items") || keyword.ends_with("Properties");
                    let each = if is_count { COUNT_DIGIT_BYTES } else { DIGIT_BYTES };
                    own += digits * each * (digits / 20.0).max(1.0);
                }
                _ => {}
            }
        }
        (own, definitions)
    }
}

/// An object or a list among the values of an `enum` becomes a schema.
fn of_value(value: &Value) -> f64 {
    let part = |value| SCHEMA_BYTES + of_value(value);
    match value {
        Value::Array(items) => items.iter().map(part).sum::<f64>() + SCHEMA_BYTES,
        Value::Object(fields) => {
            fields.iter().map(|(name, it)| of_literal(name) + part(it)).sum::<f64>() + SCHEMA_BYTES
        }
        Value::String(text) => of_literal(text),
        _ => SCHEMA_BYTES,
    }
}

//! Refuses the schemas that llguidance takes and then cannot bear.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

/// A token takes time by the square of the ways in which the text could go on.
const MOST_ALTERNATIVES: usize = 1024;
/// llguidance follows references by recursion, and has no limit for that. It follows each once, so
/// the sum of their depths bounds its stack.
const MOST_REFERENCE_DEPTHS: usize = 8192;
/// Remainders are computed in 32 bits.
const MOST_DIVISOR_DIGITS: usize = 8;

pub(super) fn check(schema: &Value) -> Result<(), String> {
    let (mut pending, mut depths) = (vec![(schema, 1)], 0);
    while let Some((value, depth)) = pending.pop() {
        match value {
            Value::Array(items) => pending.extend(items.iter().map(|it| (it, depth + 1))),
            Value::Object(fields) => {
                check_keywords(fields)?;
                depths += if value["$ref"].is_string() { depth } else { 0 };
                pending.extend(fields.values().map(|it| (it, depth + 1)));
            }
            _ => {}
        }
    }
    if depths > MOST_REFERENCE_DEPTHS {
        let limit = MOST_REFERENCE_DEPTHS;
        return Err(format!(
            "the depths of its $refs add up to {depths}, and the limit is {limit}"
        ));
    }
    Ok(())
}

fn check_keywords(schema: &Map<String, Value>) -> Result<(), String> {
    let list = |name| schema.get(name).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let required = BTreeSet::from_iter(list("required").iter().filter_map(Value::as_str));
    let names = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let counts = [
        (
            names.filter(|it| !required.contains(it.as_str())).count(),
            "optional properties in an object",
        ),
        (list("anyOf").len(), "schemas in an anyOf"),
        (list("oneOf").len(), "schemas in a oneOf"),
    ];
    if let Some((count, what)) = counts.into_iter().find(|it| it.0 > MOST_ALTERNATIVES) {
        return Err(format!("it has {count} {what}, and the limit is {MOST_ALTERNATIVES}"));
    }
    let divisor = schema.get("multipleOf").and_then(Value::as_f64).unwrap_or(1.0);
    if divisor.to_string().replace('.', "").len() > MOST_DIVISOR_DIGITS {
        return Err(format!("a multipleOf can have up to {MOST_DIVISOR_DIGITS} digits"));
    }
    Ok(())
}

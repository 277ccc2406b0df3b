//! Prepares a JSON Schema for llguidance, which refuses some harmless keywords, and takes some
//! schemas that it then cannot bear.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

/// A token takes time by the square of the ways in which the text could go on.
const MOST_ALTERNATIVES: usize = 1024;
/// llguidance follows references by recursion, and has no limit for that. It follows each once, so
/// the sum of their depths bounds its stack.
const MOST_REFERENCE_DEPTHS: usize = 8192;
/// Remainders are computed in 32 bits.
const MOST_DIVISOR_DIGITS: usize = 8;

/// Those that llguidance enforces. JSON Schema takes any other for an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Keywords whose value is a schema or a list of them, and those whose value names schemas.
pub(super) const WITH_SCHEMAS: [&str; 8] = [
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
    "propertyNames",
];
pub(super) const WITH_NAMED_SCHEMAS: [&str; 4] =
    ["$defs", "definitions", "patternProperties", "properties"];

/// Takes out the keywords that forbid nothing.
pub(super) fn simplify(schema: &mut Value) {
    let fields = match schema {
        Value::Array(several) => return several.iter_mut().for_each(simplify),
        Value::Object(fields) => fields,
        _ => return,
    };
    for (keyword, value) in fields.iter_mut() {
        match value {
            Value::Object(named) if WITH_NAMED_SCHEMAS.contains(&&**keyword) => {
                named.values_mut().for_each(simplify);
            }
            _ if WITH_SCHEMAS.contains(&&**keyword) => simplify(value),
            _ => {}
        }
    }
    let [has_if, has_then, has_else, has_contains] =
        ["if", "then", "else", "contains"].map(|it| fields.contains_key(it));
    fields.retain(|keyword, value| match &**keyword {
        "format" => value.as_str().is_none_or(|it| FORMATS.contains(&it)),
        "uniqueItems" | "not" => *value != false,
        "propertyNames" => !takes_all(value, Some("string")),
        "unevaluatedItems" | "unevaluatedProperties" => !takes_all(value, None),
        "dependencies" | "dependentRequired" | "dependentSchemas" => !takes_all(value, None),
        "if" => has_then || has_else,
        "then" | "else" => has_if,
        "minContains" | "maxContains" => has_contains,
        _ => true,
    });
}

/// Whether every value fits, or every value of that type.
fn takes_all(schema: &Value, of_type: Option<&str>) -> bool {
    let is_idle = |(keyword, value): (&String, &Value)| match &**keyword {
        "type" => of_type.is_some_and(|it| value == it),
        "minLength" => value == 0,
        "title" | "description" | "$comment" => value.is_string(),
        _ => false,
    };
    schema.as_object().map_or(*schema == true, |fields| fields.iter().all(is_idle))
}

pub(super) fn check_limits(schema: &Value) -> Result<(), String> {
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

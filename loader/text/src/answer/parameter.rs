//! What the text of an XML call's parameter means. A string has no quotes there, so only the
//! schema tells the number 1 from the string "1".

use serde_json::{Value, json};

/// Keywords that forbid nothing.
pub(super) const ANNOTATIONS: [&str; 9] = [
    "$comment",
    "$defs",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "title",
];
/// References may go round.
const MOST_VISITS: usize = 256;

pub(super) struct Parameter<'a> {
    /// The schemas of which a value must fit one.
    pub alternatives: Vec<&'a Value>,
    /// Whether a grammar writes its strings as JSON, which it must to enforce more than their type.
    pub is_quoted: bool,
}

impl<'a> Parameter<'a> {
    pub fn of(parameters: &'a Value, name: &str, is_bound: bool) -> Self {
        let (mut open, mut alternatives) = (vec![&parameters["properties"][name]], Vec::new());
        for _ in 0..MOST_VISITS {
            let Some(schema) = open.pop() else { break };
            let reference =
                schema["$ref"].as_str().and_then(|it| parameters.pointer(it.strip_prefix('#')?));
            match (reference, schema["anyOf"].as_array()) {
                (Some(target), _) if has_only(schema, &["$ref"]) => open.push(target),
                (_, Some(several)) if has_only(schema, &["anyOf"]) => open.extend(several),
                _ => alternatives.push(schema),
            }
        }
        alternatives.extend(open);
        let is_free = |it: &&Value| has_only(it, &["type"]);
        let takes_any_text = alternatives.iter().all(is_free)
            && alternatives.iter().any(|it| has_type_of(it, &json!("")));
        Self { alternatives, is_quoted: is_bound && !takes_any_text }
    }

    /// Whether any text is just that string, and so can be passed on as it comes.
    pub fn is_text(&self) -> bool {
        !self.is_quoted && self.alternatives.iter().all(|it| it["type"] == "string")
    }

    pub fn to_json(&self, text: &str) -> String {
        // Templates write these as Python does.
        let spelled = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let fits = |value: &Value| self.alternatives.iter().any(|it| may_take(it, value));
        let is_string = |it: &&Value| has_type_of(it, &json!(""));
        match serde_json::from_str::<Value>(spelled) {
            Ok(Value::String(_)) if self.is_quoted => spelled.into(),
            Ok(value)
                if !value.is_string()
                    && (fits(&value) || !self.alternatives.iter().any(is_string)) =>
            {
                spelled.into()
            }
            _ => json!(text).to_string(),
        }
    }
}

pub(super) fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_harmless = |it: &String| keywords.contains(&&**it) || ANNOTATIONS.contains(&&**it);
    *schema != false && schema.as_object().is_none_or(|it| it.keys().all(is_harmless))
}

/// As far as its type and its list of values tell.
pub(super) fn may_take(schema: &Value, value: &Value) -> bool {
    has_type_of(schema, value)
        && schema["enum"].as_array().is_none_or(|it| it.contains(value))
        && schema.get("const").is_none_or(|it| it == value)
}

fn has_type_of(schema: &Value, value: &Value) -> bool {
    let is_its = |name: &Value| match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(it) => {
            name == "number" || name == "integer" && it.as_f64().is_some_and(|it| it.fract() == 0.0)
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    };
    match &schema["type"] {
        Value::Null => true,
        Value::Array(names) => names.iter().any(is_its),
        name => is_its(name),
    }
}

//! The parameters of an XML call, as rules of a grammar.

use serde_json::{Value, json};

use super::Function;
use super::marker::literal;
use super::parameter::{Parameter, has_only, may_take};
use super::xml_call::PARAMETER;

/// `any_parameters` takes any arguments.
pub(super) const RULES: &str = r#"
any_parameters: ("<parameter=" KEY any_value "\n")*
any_value[lazy]: TEXT? "</parameter>"
KEY: /[^<>\n]+>\n/
"#;
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// In the schema's order. `part` takes a schema, and gives the rule for JSON that fits it.
pub(super) fn parameters(
    function: &Function,
    mut part: impl FnMut(Value) -> Result<String, String>,
) -> Result<String, String> {
    let root = &function.parameters;
    let required = root["required"].as_array().map_or(&[][..], Vec::as_slice);
    let is_listed =
        |name: &Value| name.as_str().is_some_and(|it| !root["properties"][it].is_null());
    let is_plain = has_only(root, &["type", "properties", "required", "additionalProperties"]);
    if !is_plain || !required.iter().all(is_listed) || !may_take(root, &json!({})) {
        return Err("this model's calls can be kept only to a plain list of properties".into());
    }
    let mut rules = Vec::new();
    for (name, schema) in root["properties"].as_object().into_iter().flatten() {
        if name.contains(['>', '\n']) {
            return Err(format!("this model cannot write the name {name:?}"));
        }
        let (parameter, [opening, closing]) = (Parameter::of(root, name, true), PARAMETER);
        let ended = |text: &str| literal(&format!("{text}\n{closing}"));
        let value = match listed_values(&parameter) {
            _ if !parameter.is_quoted => "any_value".into(),
            Some(texts) => {
                format!("({})", Vec::from_iter(texts.iter().map(|it| ended(it))).join(" | "))
            }
            None => format!("{} {}", part(standing_alone(schema, root)?)?, ended("")),
        };
        let optional = if required.contains(&json!(name)) { "" } else { "?" };
        rules.push(format!(
            "({} {value} \"\\n\"){optional}",
            literal(&format!("{opening}{name}>\n"))
        ));
    }
    Ok(rules.join(" "))
}

/// How each is written, if the schema only lists its values.
fn listed_values(parameter: &Parameter) -> Option<Vec<String>> {
    let mut texts = Vec::new();
    for &schema in &parameter.alternatives {
        let values = match (schema["enum"].as_array(), schema.get("const")) {
            _ if !has_only(schema, &["type", "enum", "const"]) => return None,
            (Some(values), _) => values.as_slice(),
            (_, Some(value)) => std::slice::from_ref(value),
            _ if schema["type"] == "null" => &[Value::Null],
            _ => return None,
        };
        for value in values.iter().filter(|it| may_take(schema, it)) {
            let json = value.to_string();
            let is_read_back = |it: &&str| {
                !it.contains(PARAMETER[1])
                    && !it.starts_with(['"', '[', '{'])
                    && parameter.to_json(it) == json
            };
            texts.push(value.as_str().filter(is_read_back).unwrap_or(&json).to_owned());
        }
    }
    Some(texts).filter(|it| !it.is_empty())
}

/// A property's schema, with the definitions that it may refer to.
fn standing_alone(schema: &Value, root: &Value) -> Result<Value, String> {
    let mut alone = schema.clone();
    if has_reference(schema) {
        alone = json!({"anyOf": [schema]});
        DEFINITIONS
            .iter()
            .filter(|&&it| !root[it].is_null())
            .for_each(|&it| alone[it] = root[it].clone());
    }
    let text = alone.to_string();
    let is_definition =
        |rest: &str| DEFINITIONS.iter().any(|it| rest.starts_with(&format!("#/{it}/")));
    match text.split(r#""$ref":""#).skip(1).all(is_definition) {
        true => Ok(alone),
        false => Err("with this model, a $ref must lead into $defs".into()),
    }
}

pub(super) fn has_reference(schema: &Value) -> bool {
    schema.to_string().contains(r#""$ref":"#)
}

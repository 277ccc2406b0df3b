//! What a caller knows an input or an output by: its keyword, or the keys that lead to it.

use serde_json::Value;

/// One for each of `count` tensors. It is the position, if no key leads to the tensor, or if the
/// call spec also has values that are no tensors.
pub(super) fn keys_in(call_spec: &str, count: usize, are_inputs: bool) -> Vec<String> {
    let (spec, mut keys) =
        (serde_json::from_str::<Value>(call_spec).unwrap_or_default(), Vec::new());
    // The inputs are a pair of the positional arguments and the keywords.
    let roots = if are_inputs { children(&spec[1]) } else { std::slice::from_ref(&spec[1]) };
    roots.iter().for_each(|root| collect(root, None, &mut keys));
    if keys.len() != count {
        keys.clear();
    }
    (0..count).map(|at| keys.get_mut(at).and_then(Option::take).unwrap_or(at.to_string())).collect()
}

fn children(node: &Value) -> &[Value] {
    node["children_spec"].as_array().map_or(&[], Vec::as_slice)
}

fn collect(node: &Value, path: Option<String>, keys: &mut Vec<Option<String>>) {
    if node["type"].is_null() {
        return keys.push(path);
    }
    let context = node["context"]
        .as_str()
        .and_then(|it| serde_json::from_str::<Value>(it).ok())
        .unwrap_or_default();
    // A dataclass lists the fields that have values, and then those that are None.
    let names = if context[0].is_array() { &context[0] } else { &context };
    for (at, child) in children(node).iter().enumerate() {
        let path = match (&path, names[at].as_str()) {
            (Some(path), Some(name)) => Some(format!("{path}.{name}")),
            (Some(path), None) => Some(format!("{path}.{at}")),
            (None, name) => name.map(String::from),
        };
        collect(child, path, keys);
    }
}

//! What a caller knows an input or an output by: its keyword, or the keys that lead to it.

use aotload_abi::Survey;
use serde_json::Value;

/// For each of `count` outputs. It is the position, if no key leads to the tensor, or if the call
/// spec also has values that are no tensors.
pub(super) fn of_outputs(call_spec: &str, count: usize) -> Vec<String> {
    let spec = serde_json::from_str::<Value>(call_spec).unwrap_or_default();
    let leaves = Some(leaves_of(std::slice::from_ref(&spec[1]))).filter(|it| it.len() == count);
    keys_at(&leaves.unwrap_or_default(), 0..count)
}

/// The keys of the inputs, for each way in which they can lie among the values of the call spec.
///
/// A value that is no tensor is compiled in. But the compiler numbers all values in turn after the
/// weights, so the numbers in the inputs' names tell how far apart they are.
pub(super) fn of_inputs(survey: &Survey) -> Vec<Vec<String>> {
    // The inputs are a pair of the positional arguments and the keywords.
    let spec = serde_json::from_str::<Value>(&survey.call_spec[0]).unwrap_or_default();
    let (leaves, names) = (leaves_of(children(&spec[1])), &survey.input_names);
    if leaves.len() == names.len() {
        return vec![keys_at(&leaves, 0..names.len())];
    }
    let number = |name: &String| name.strip_prefix("arg")?.strip_suffix("_1")?.parse().ok();
    let numbers: Vec<usize> = names.iter().map(number).collect::<Option<_>>().unwrap_or_default();
    let (Some(&first), Some(&last)) = (numbers.iter().min(), numbers.iter().max()) else {
        return Vec::new();
    };
    // The artifact lacks the weights that it does not use, so there may have been more.
    let weights = survey.constants.iter().filter(|it| it.is_parameter).count();
    let starts = weights.max(last.saturating_add(1).saturating_sub(leaves.len()))..=first;
    let mut all =
        Vec::from_iter(starts.map(|start| keys_at(&leaves, numbers.iter().map(|it| it - start))));
    all.dedup();
    all
}

/// The subscripts that lead to each of `count` tensors, such as `[0][mask]`. There are none if the
/// call spec has other values too.
pub(super) fn subscripts(call_spec: &str, count: usize) -> Vec<String> {
    let (spec, mut leaves) =
        (serde_json::from_str::<Value>(call_spec).unwrap_or_default(), Vec::new());
    collect(&spec[1], Leaf::default(), &mut leaves);
    leaves.truncate(if leaves.len() == count { count } else { 0 });
    leaves.into_iter().map(|it| it.subscripts).collect()
}

#[derive(Default)]
struct Leaf {
    key: Option<String>,
    subscripts: String,
}

fn keys_at(leaves: &[Leaf], places: impl Iterator<Item = usize>) -> Vec<String> {
    let key = |(position, at): (usize, usize)| {
        leaves.get(at).and_then(|it| it.key.clone()).unwrap_or(position.to_string())
    };
    places.enumerate().map(key).collect()
}

fn leaves_of(roots: &[Value]) -> Vec<Leaf> {
    let mut leaves = Vec::new();
    roots.iter().for_each(|root| collect(root, Leaf::default(), &mut leaves));
    leaves
}

fn children(node: &Value) -> &[Value] {
    node["children_spec"].as_array().map_or(&[], Vec::as_slice)
}

fn collect(node: &Value, path: Leaf, leaves: &mut Vec<Leaf>) {
    if node["type"].is_null() {
        return leaves.push(path);
    }
    let context = node["context"]
        .as_str()
        .and_then(|it| serde_json::from_str::<Value>(it).ok())
        .unwrap_or_default();
    // A dataclass lists the fields that have values, and then those that are None.
    let names = if context[0].is_array() { &context[0] } else { &context };
    for (at, child) in children(node).iter().enumerate() {
        let key = match (&path.key, names[at].as_str()) {
            (Some(path), Some(name)) => Some(format!("{path}.{name}")),
            (Some(path), None) => Some(format!("{path}.{at}")),
            (None, name) => name.map(String::from),
        };
        let place = names[at].as_i64().unwrap_or(at as i64).to_string();
        let subscripts = format!("{}[{}]", path.subscripts, names[at].as_str().unwrap_or(&place));
        collect(child, Leaf { key, subscripts }, leaves);
    }
}

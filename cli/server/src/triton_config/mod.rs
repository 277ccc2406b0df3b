//! A model's `config.pbtxt` in a Triton repository.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use regex::{Captures, Regex};
use serde::Deserialize;
use serde_json::{Value, json};

/// Each instance has a thread and working memory.
const MOST_INSTANCES: usize = 256;

/// The settings that have their effect.
const HONOURED: &str = "name default_model_filename max_batch_size version_policy.specific.versions \
    input.name input.data_type input.dims input.reshape.shape input.format \
    output.name output.data_type output.dims output.reshape.shape \
    dynamic_batching.preferred_batch_size dynamic_batching.max_queue_delay_microseconds \
    instance_group.name instance_group.count";

static SCHEMA: LazyLock<Option<MessageDescriptor>> = LazyLock::new(|| {
    let mut pool = DescriptorPool::new();
    let file = protox_parse::parse("config.proto", include_str!("config.proto")).ok()?;
    pool.add_file_descriptor_proto(file).ok()?;
    pool.get_message_by_name("Config")
});

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Config {
    pub default_model_filename: String,
    /// 0 if the shapes are whole, and no dimension counts items.
    pub max_batch_size: usize,
    pub input: Vec<Port>,
    pub output: Vec<Port>,
    pub dynamic_batching: Option<DynamicBatching>,
    /// The fields that the file sets.
    #[serde(skip)]
    given: Value,
    /// With the defaults too, as Triton shows it.
    #[serde(skip)]
    pub whole: Value,
}

/// An input or an output.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Port {
    pub name: String,
    pub data_type: String,
    pub dims: Vec<i64>,
    pub reshape: Option<Reshape>,
}

/// What the model has in place of a port's `dims`.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Reshape {
    pub shape: Vec<i64>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct DynamicBatching {
    pub preferred_batch_size: Vec<usize>,
    pub max_queue_delay_microseconds: u64,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, String> {
        let schema = SCHEMA.clone().ok_or("an internal check failed")?;
        let message = DynamicMessage::parse_text_format(schema, &with_colons(text)?)
            .map_err(|it| it.to_string())?;
        let to_json = |skips_defaults| {
            let options = SerializeOptions::new().use_proto_field_name(true);
            let options =
                options.stringify_64_bit_integers(false).skip_default_fields(skips_defaults);
            message
                .serialize_with_options(serde_json::value::Serializer, &options)
                .map_err(|it| it.to_string())
        };
        let (given, whole) = (to_json(true)?, to_json(false)?);
        let read = Self::deserialize(&given).map_err(|it| it.to_string())?;
        let config = Self { given, whole, ..read };
        if config.instances() > MOST_INSTANCES {
            return Err(format!("instance_group asks for over {MOST_INSTANCES} instances"));
        }
        Ok(config)
    }

    /// Those of a `specific` policy.
    pub fn versions(&self) -> Vec<u64> {
        Vec::deserialize(&self.given["version_policy"]["specific"]["versions"]).unwrap_or_default()
    }

    pub fn instances(&self) -> usize {
        let groups = self.given["instance_group"].as_array().into_iter().flatten();
        groups.map(|it| it["count"].as_u64().unwrap_or(1) as usize).sum::<usize>().max(1)
    }

    /// The settings that have no effect, such as `optimization.cuda.graphs`.
    pub fn ignored(&self, is_on_gpu: bool) -> Vec<String> {
        let kind = if is_on_gpu { "KIND_GPU" } else { "KIND_CPU" };
        let already_so = [
            ("platform", json!("torch_aoti")),
            ("backend", json!("pytorch")),
            ("version_policy.latest.num_versions", json!(1)),
            ("instance_group.kind", json!(kind)),
            ("instance_group.kind", json!("KIND_MODEL")),
        ];
        let mut settings = Vec::new();
        flatten(String::new(), &self.given, &mut settings);
        settings.retain(|(name, value)| {
            let is_part = |it: &str| {
                it.strip_prefix(name.as_str())
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            };
            !name.is_empty()
                && !HONOURED.split(' ').any(is_part)
                && !already_so.iter().any(|it| (it.0, &it.1) == (name, value))
        });
        let mut names = Vec::from_iter(settings.into_iter().map(|it| it.0));
        names.sort();
        names.dedup();
        names
    }
}

/// The format allows `input [`, which is how Triton's files have it. The library wants `input: [`.
fn with_colons(text: &str) -> Result<String, String> {
    let skipped = r#""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*"#;
    let pattern = Regex::new(&format!(r"{skipped}|([a-z_]+)((?:\s|#.*\n)*\[)"));
    let mended = |found: &Captures| match found.get(1) {
        Some(name) => format!("{}:{}", name.as_str(), &found[2]),
        None => found[0].into(),
    };
    Ok(pattern.map_err(|it| it.to_string())?.replace_all(text, mended).into())
}

fn flatten<'a>(path: String, value: &'a Value, settings: &mut Vec<(String, &'a Value)>) {
    match value {
        Value::Array(items) => items.iter().for_each(|it| flatten(path.clone(), it, settings)),
        Value::Object(fields) if !fields.is_empty() => {
            let dot = if path.is_empty() { "" } else { "." };
            fields
                .iter()
                .for_each(|(name, it)| flatten(format!("{path}{dot}{name}"), it, settings));
        }
        _ => settings.push((path, value)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_strings_hide_nothing_and_add_nothing() {
        let text = "# default_model_filename: \"old.pt2\"\r\nname: \"a \\\" # versions: 9\"\r\n\
            default_model_filename : 'my net [2]#.pt2'\r\nversion_policy { specific { versions: [1, 3] versions: 4 } }";
        let config = Config::parse(text).unwrap();
        assert_eq!(
            (&*config.default_model_filename, config.versions()),
            ("my net [2]#.pt2", vec![1, 3, 4])
        );
        assert!(Config::parse("max_batch_sise: 4").err().unwrap().contains("max_batch_sise"));
    }

    #[test]
    fn what_has_no_effect_is_named() {
        let text = r#"platform: "torch_aoti" dynamic_batching {} sequence_batching {}
            instance_group [{count: 2 kind: KIND_GPU}, {kind: KIND_CPU}]
            output { name: "y" dims: [1] reshape {} label_filename: "labels.txt" }
            parameters { key: "INFERENCE_MODE" value { string_value: "true" } }"#;
        let config = Config::parse(text).unwrap();
        let parameter = "parameters.INFERENCE_MODE.string_value";
        assert_eq!(
            config.ignored(false),
            ["instance_group.kind", "output.label_filename", parameter, "sequence_batching"]
        );
        assert_eq!(config.instances(), 3);
    }
}

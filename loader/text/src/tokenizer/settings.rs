//! What the files that come with a tokenizer say. One that is absent or is not valid says nothing.

use serde_json::Value;

use crate::text_file;

pub struct Settings {
    tokenizer_config: Value,
    special_tokens_map: Value,
    generation_config: Value,
    template_file: Option<String>,
}

impl Settings {
    /// `read` gives the file of a name, if there is one.
    pub(super) fn parse(read: impl Fn(&str) -> Option<Vec<u8>>) -> Self {
        let text = |name| text_file::decode(&read(name)?).map(String::from);
        let json =
            |name| text(name).and_then(|it| serde_json::from_str(&it).ok()).unwrap_or_default();
        Self {
            tokenizer_config: json("tokenizer_config.json"),
            special_tokens_map: json("special_tokens_map.json"),
            generation_config: json("generation_config.json"),
            template_file: text("chat_template.jinja"),
        }
    }

    /// The text of the token that transformers calls `name`, such as `bos_token`.
    pub(super) fn token(&self, name: &str) -> Option<&str> {
        let tokens = [&self.tokenizer_config[name], &self.special_tokens_map[name]];
        tokens.into_iter().find_map(|token| token.as_str().or(token["content"].as_str()))
    }

    pub(super) fn end_ids(&self) -> impl Iterator<Item = u32> {
        let ids = match &self.generation_config["eos_token_id"] {
            Value::Array(several) => several.as_slice(),
            one => std::slice::from_ref(one),
        };
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok())
    }

    pub(super) fn chat_template(&self) -> Option<&str> {
        let configured = match &self.tokenizer_config["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|it| it["name"] == "default").map(|it| &it["template"])
            }
            only => Some(only),
        };
        self.template_file.as_deref().or(configured.and_then(Value::as_str))
    }
}

#[cfg(test)]
mod tests {
    use super::Settings;

    fn settings(files: &[(&str, &str)]) -> Settings {
        Settings::parse(|wanted| {
            files.iter().find(|(name, _)| *name == wanted).map(|(_, text)| text.as_bytes().into())
        })
    }

    #[test]
    fn a_template_file_comes_before_the_configured_default() {
        let config = (
            "tokenizer_config.json",
            r#"{"chat_template": [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]}"#,
        );
        assert_eq!(settings(&[config]).chat_template(), Some("b"));
        assert_eq!(settings(&[config, ("chat_template.jinja", "c")]).chat_template(), Some("c"));
        assert_eq!(settings(&[("tokenizer_config.json", "[")]).chat_template(), None);
    }

    #[test]
    fn tokens_and_ids_are_read_in_each_of_their_forms() {
        let found = settings(&[
            ("tokenizer_config.json", r#"{"bos_token": "a", "eos_token": null}"#),
            ("special_tokens_map.json", r#"{"bos_token": "b", "eos_token": {"content": "c"}}"#),
        ]);
        let tokens = ["bos_token", "eos_token", "pad_token"].map(|name| found.token(name));
        assert_eq!(tokens, [Some("a"), Some("c"), None]);
        for (json, ids) in
            [(r#"{"eos_token_id": 2}"#, &[2][..]), (r#"{"eos_token_id": [7, -1, 9]}"#, &[7, 9])]
        {
            assert_eq!(
                Vec::from_iter(settings(&[("generation_config.json", json)]).end_ids()),
                ids
            );
        }
    }
}

//! What the files that come with a tokenizer say. One that is absent says nothing.

use std::io;

use serde_json::{Map, Value};

use crate::{Error, Result, text_file};

pub struct Settings {
    tokenizer_config: Value,
    special_tokens_map: Value,
    generation_config: Value,
    template_file: Option<String>,
}

impl Settings {
    /// `read` gives the file of a name, and `shown` what to call it in a message.
    pub(super) fn parse(
        read: impl Fn(&str) -> io::Result<Vec<u8>>,
        shown: impl Fn(&str) -> String,
    ) -> Result<Self> {
        let text = |file| match read(file) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::Unreadable { name: shown(file), cause }),
            Ok(bytes) => text_file::decode(&bytes)
                .map(|it| Some(it.into_owned()))
                .ok_or_else(|| Error::NotText { name: shown(file) }),
        };
        let json = |file| match text(file)? {
            Some(text) => serde_json::from_str::<Map<_, _>>(&text)
                .map(Value::Object)
                .map_err(|cause| Error::BadJson { name: shown(file), cause }),
            None => Ok(Value::Null),
        };
        Ok(Self {
            tokenizer_config: json("tokenizer_config.json")?,
            special_tokens_map: json("special_tokens_map.json")?,
            generation_config: json("generation_config.json")?,
            template_file: text("chat_template.jinja")?,
        })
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
    use super::*;

    fn parsed(files: &[(&str, impl AsRef<[u8]>)]) -> Result<Settings> {
        let read = |wanted: &str| {
            let file = files.iter().find(|(name, _)| *name == wanted);
            file.map(|(_, bytes)| bytes.as_ref().into()).ok_or(io::ErrorKind::NotFound.into())
        };
        Settings::parse(read, str::to_owned)
    }

    fn settings(files: &[(&str, &str)]) -> Settings {
        parsed(files).unwrap()
    }

    #[test]
    fn a_file_that_is_there_and_unreadable_is_an_error_with_its_name_and_the_cause() {
        for (name, bytes, cause) in [
            ("tokenizer_config.json", &b"{\"a\": 1,}"[..], "trailing comma at line 1"),
            ("generation_config.json", b"{\"eos_token_id\": [", "EOF"),
            ("special_tokens_map.json", b"[]", "expected a map"),
            ("chat_template.jinja", b"caf\xe9", "save it as UTF-8"),
        ] {
            let error = parsed(&[(name, bytes)]).err().unwrap().to_string();
            assert!(error.starts_with(name) && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_template_file_comes_before_the_configured_default() {
        let config = (
            "tokenizer_config.json",
            r#"{"chat_template": [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]}"#,
        );
        assert_eq!(settings(&[config]).chat_template(), Some("b"));
        assert_eq!(settings(&[config, ("chat_template.jinja", "c")]).chat_template(), Some("c"));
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

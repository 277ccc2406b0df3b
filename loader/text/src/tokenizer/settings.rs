//! What the files that come with a tokenizer say. One that is absent says nothing.

use std::collections::BTreeMap;
use std::io;

use serde_json::{Map, Value};
use tokenizers::AddedToken;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;

use crate::{Error, Result, text_file};

pub struct Settings {
    tokenizer_config: Value,
    special_tokens_map: Value,
    generation_config: Value,
    template_file: Option<String>,
    /// `chat_template.json`, which older multimodal models have.
    processor_template: Value,
    tool_template_file: Option<String>,
    /// By their ids.
    pub(super) added: BTreeMap<u32, AddedToken>,
    /// They are from `tokenizer_config.json`, which overrules `tokenizer.json`.
    pub(super) has_described_tokens: bool,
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
        let mut settings = Self {
            tokenizer_config: json("tokenizer_config.json")?,
            special_tokens_map: json("special_tokens_map.json")?,
            generation_config: json("generation_config.json")?,
            template_file: text("chat_template.jinja")?,
            processor_template: json("chat_template.json")?,
            tool_template_file: text("additional_chat_templates/tool_use.jinja")?,
            added: BTreeMap::new(),
            has_described_tokens: false,
        };
        // transformers reads the older file only in the absence of the newer entry.
        let listed = json("added_tokens.json")?;
        let (file, added) = match settings.tokenizer_config["added_tokens_decoder"].as_object() {
            Some(described) => {
                settings.has_described_tokens = true;
                ("tokenizer_config.json", described_tokens(described))
            }
            None => ("added_tokens.json", settings.listed_tokens(&listed)),
        };
        settings.added =
            added.map_err(|entry| Error::BadAddedToken { name: shown(file), entry })?;
        Ok(settings)
    }

    /// `{"<a>": 7}`. The error is the key of a wrong entry.
    fn listed_tokens(&self, listed: &Value) -> Result<BTreeMap<u32, AddedToken>, String> {
        let specials = Vec::from_iter(self.special_tokens().map(|token| token.content));
        let token = |(text, id): (&String, &Value)| {
            let id = id.as_u64().and_then(|id| id.try_into().ok()).ok_or(text)?;
            Ok((id, AddedToken::from(text, specials.contains(text))))
        };
        listed.as_object().into_iter().flatten().map(token).collect()
    }

    /// `bos_token` and its kind, and any that a model has of its own, such as `image_token`.
    pub(super) fn token_names(&self) -> impl Iterator<Item = &str> {
        let keys = self.token_tables().into_iter().filter_map(Value::as_object).flat_map(Map::keys);
        keys.map(String::as_str).filter(|name| name.ends_with("_token"))
    }

    fn token_tables(&self) -> [&Value; 3] {
        let config = &self.tokenizer_config;
        [config, &self.special_tokens_map, &config["extra_special_tokens"]]
    }

    fn entry(&self, name: &str) -> Option<&Value> {
        self.token_tables().into_iter().map(|table| &table[name]).find(|it| text_of(it).is_some())
    }

    /// Those that are called special, with no id given.
    pub(super) fn special_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let lists = self.token_tables().into_iter().flat_map(|table| {
            ["additional_special_tokens", "extra_special_tokens"].map(|name| table[name].as_array())
        });
        let named = self.token_names().filter_map(|name| self.entry(name));
        named.chain(lists.flatten().flatten()).filter_map(|entry| added_token(entry, true))
    }

    /// One of the flags of `tokenizer_config.json`, if it is set.
    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.tokenizer_config[name].as_bool()
    }

    /// Where transformers' `LlamaTokenizer` puts a space before text that starts with none, if the
    /// settings are for that class. It goes by them, and not by the tokenizer's file.
    pub(super) fn prefix_space(&self) -> Option<PrependScheme> {
        let (is_legacy, adds_space) = (self.flag("legacy"), self.flag("add_prefix_space"));
        let is_llamas = match self.tokenizer_config["tokenizer_class"].as_str() {
            Some(class) => class.contains("LlamaTokenizer"),
            None => is_legacy.or(adds_space).is_some(),
        };
        is_llamas.then_some(match (adds_space, is_legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        })
    }

    /// The text of the token that transformers calls `name`, such as `bos_token`.
    pub(super) fn token(&self, name: &str) -> Option<&str> {
        text_of(self.entry(name)?)
    }

    pub(super) fn end_ids(&self) -> impl Iterator<Item = u32> {
        let ids = match &self.generation_config["eos_token_id"] {
            Value::Array(several) => several.as_slice(),
            one => std::slice::from_ref(one),
        };
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// `name` is `default` or `tool_use`.
    pub(super) fn chat_template(&self, name: &str) -> Option<&str> {
        let is_default = name == "default";
        let configured = match &self.tokenizer_config["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|it| it["name"] == name).map(|it| &it["template"])
            }
            only => is_default.then_some(only),
        };
        let file = if is_default { &self.template_file } else { &self.tool_template_file };
        let configured = configured.filter(|_| self.template_file.is_none());
        let processors = self.processor_template["chat_template"].as_str().filter(|_| is_default);
        file.as_deref().or(configured.and_then(Value::as_str)).or(processors)
    }
}

fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// From its text, or from an object with any of its properties.
fn added_token(entry: &Value, is_special: bool) -> Option<AddedToken> {
    let is_set = |flag: &str| entry[flag] == true;
    let token = AddedToken::from(text_of(entry)?, is_special || is_set("special"));
    let is_normalized = entry["normalized"].as_bool().unwrap_or(token.normalized);
    let token = token.lstrip(is_set("lstrip")).rstrip(is_set("rstrip"));
    Some(token.single_word(is_set("single_word")).normalized(is_normalized))
}

/// `{"7": {"content": "<a>"}}`. The error is the key of a wrong entry.
fn described_tokens(described: &Map<String, Value>) -> Result<BTreeMap<u32, AddedToken>, String> {
    let token = |(id, entry): (&String, &Value)| {
        id.parse().ok().zip(added_token(entry, false)).ok_or_else(|| id.clone())
    };
    described.iter().map(token).collect()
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
            ("added_tokens.json", b"{\"<a>\": -1}", "the added token <a>"),
            ("tokenizer_config.json", b"{\"added_tokens_decoder\": {\"7\": 1}}", "added token 7"),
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
        let processors = ("chat_template.json", r#"{"chat_template": "p"}"#);
        assert_eq!(settings(&[processors]).chat_template("default"), Some("p"));
        assert_eq!(settings(&[config, processors]).chat_template("default"), Some("b"));
        assert_eq!(
            settings(&[config, ("chat_template.jinja", "c")]).chat_template("default"),
            Some("c")
        );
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

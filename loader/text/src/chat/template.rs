//! Turns messages into the prompt for the next answer.

use std::collections::BTreeMap;
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::Message;
use super::jinja::Jinja;
use crate::{Error, Result, Tokenizer, text_file};

struct BuiltIn {
    name: &'static str,
    /// The special token that shows a tokenizer to be for it.
    sign: &'static str,
    source: &'static str,
}

const BUILT_IN: [BuiltIn; 3] = [
    BuiltIn { name: "llama3", sign: "<|start_header_id|>", source: include_str!("llama3.jinja") },
    BuiltIn { name: "chatml", sign: "<|im_start|>", source: include_str!("chatml.jinja") },
    BuiltIn { name: "llama2", sign: "<s>", source: include_str!("llama2.jinja") },
];

/// A character that Unicode leaves to programs. Two of them frame the number of a hidden text.
const FRAME: &str = "\u{fdd0}";

/// What a template is told, beside the messages.
pub type Variables = BTreeMap<String, Value>;

/// A Jinja template, with the special tokens of its tokenizer.
pub struct ChatTemplate {
    jinja: Jinja,
    variables: Variables,
    /// What a message must not be able to say: the special tokens, and last of all [`FRAME`].
    reserved: Vec<String>,
    finder: AhoCorasick,
}

impl ChatTemplate {
    /// `given` is a file, or the name of a built-in template. `None` if none was given, the model has none, and none suits it.
    pub fn find(given: Option<&Path>, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let Some(given) = given else {
            let suitable = BUILT_IN.iter().find(|it| tokenizer.specials().contains_key(it.sign));
            let source = tokenizer.chat_template().or(suitable.map(|it| it.source));
            return source.map(|source| Self::new(source, tokenizer)).transpose();
        };
        let source = match BUILT_IN.iter().find(|it| given.as_os_str() == it.name) {
            Some(built_in) => built_in.source.into(),
            None => text_file::read(given)?,
        };
        Self::new(&source, tokenizer).map(Some)
    }

    fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let jinja = Jinja::compile(&source.replace("\r\n", "\n"))
            .map_err(|error| Error::BadTemplate(error.to_string()))?;
        let fixed = [
            ("add_generation_prompt", json!(true)),
            ("tools", json!(null)),
            ("documents", json!(null)),
        ];
        let tokens = ["bos_token", "eos_token", "unk_token", "pad_token"].into_iter();
        let tokens = tokens.filter_map(|name| Some((name, tokenizer.named(name)?.into())));
        let variables = tokens.chain(fixed).map(|(name, value)| (name.into(), value)).collect();
        let reserved = Vec::from_iter(tokenizer.specials().keys().cloned().chain([FRAME.into()]));
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(&reserved)
            .map_err(|error| Error::BadTemplate(error.to_string()))?;
        Ok(Self { jinja, variables, reserved, finder })
    }

    /// Only the template makes special tokens. Their text in a message stays text. A prompt far
    /// beyond `context` tokens is refused before it is encoded.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        extra: &Variables,
        context: usize,
    ) -> Result<Vec<u32>> {
        let hide = |it: &Message| Message { role: it.role, content: self.hide(&it.content) };
        let mut variables = extra.clone();
        variables.extend(self.variables.clone());
        variables.insert("messages".into(), json!(Vec::from_iter(messages.iter().map(hide))));
        let text = self.jinja.render(Serde(variables).into()).map_err(|error| {
            Error::MessagesRefused(error.detail().map_or_else(|| error.to_string(), String::from))
        })?;
        tokenizer.check_length(&self.reveal(&text), context)?;
        if !text.contains(FRAME)
            && let Some(tokens) = tokenizer.encode_marked(&text)?
        {
            return Ok(tokens);
        }
        let (mut tokens, mut done) = (Vec::new(), 0);
        for found in self.finder.find_iter(&text) {
            if let Some(&special) = tokenizer.specials().get(&text[found.range()]) {
                tokens.extend(tokenizer.encode_plain(&self.reveal(&text[done..found.start()]))?);
                tokens.push(special);
                done = found.end();
            }
        }
        tokens.extend(tokenizer.encode_plain(&self.reveal(&text[done..]))?);
        Ok(tokens)
    }

    fn hide(&self, text: &str) -> String {
        let mut hidden = String::new();
        self.finder.replace_all_with(text, &mut hidden, |found, _, hidden| {
            *hidden += &format!("{FRAME}{}{FRAME}", found.pattern().as_usize());
            true
        });
        hidden
    }

    fn reveal<'a>(&'a self, text: &'a str) -> String {
        let original = |(at, part): (usize, &'a str)| {
            let hidden = part
                .parse()
                .ok()
                .filter(|_| at % 2 == 1)
                .and_then(|it: usize| self.reserved.get(it));
            hidden.map_or(part, String::as_str)
        };
        text.split(FRAME).enumerate().map(original).collect()
    }
}

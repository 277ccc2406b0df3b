//! Turns messages into the prompt for the next answer.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::guard::Guard;
use super::jinja::Jinja;
use super::{Message, Role, Variables};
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

/// A Jinja template, with the special tokens of its tokenizer. A clone is cheap.
#[derive(Clone)]
pub struct ChatTemplate {
    usual: Arc<Jinja>,
    /// Some models have a second one for requests with tools. If that is broken, only those fail.
    for_tools: Option<Result<Arc<Jinja>, String>>,
    /// `bos_token` and its kind.
    tokens: Variables,
    defaults: Variables,
    guard: Guard,
}

impl ChatTemplate {
    /// `given` is a file, or the name of a built-in template. `None` if none was given, the model has none, and none suits it.
    pub fn find(given: Option<&Path>, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let Some(given) = given else {
            let suitable = BUILT_IN.iter().find(|it| tokenizer.specials().contains_key(it.sign));
            let source = tokenizer.chat_template("default").or(suitable.map(|it| it.source));
            let for_tools = tokenizer.chat_template("tool_use");
            return source.map(|source| Self::new(source, for_tools, tokenizer)).transpose();
        };
        let source = match BUILT_IN.iter().find(|it| given.as_os_str() == it.name) {
            Some(built_in) => built_in.source.into(),
            None => text_file::read(given)?,
        };
        Self::new(&source, None, tokenizer).map(Some)
    }

    fn new(source: &str, for_tools: Option<&str>, tokenizer: &Tokenizer) -> Result<Self> {
        let tokens = tokenizer.named_tokens().map(|(name, text)| (name.into(), text.into()));
        let defaults = [
            ("add_generation_prompt", Value::Bool(true)),
            ("tools", Value::Null),
            ("documents", Value::Null),
        ];
        Ok(Self {
            usual: Jinja::compile(source).map_err(Error::BadTemplate)?.into(),
            for_tools: for_tools.map(|source| Jinja::compile(source).map(Arc::new)),
            tokens: tokens.collect(),
            defaults: defaults.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            guard: Guard::new(tokenizer.specials().keys())?,
        })
    }

    /// With arguments for every [`Self::encode`] that does not give its own of the same name.
    pub fn with_arguments(mut self, arguments: Variables) -> Result<Self> {
        self.check(&arguments)?;
        self.defaults.extend(arguments);
        Ok(self)
    }

    /// Whether tools make any difference to the prompt.
    pub fn takes_tools(&self) -> bool {
        self.for_tools.is_some() || self.usual.mentions("tools")
    }

    /// As transformers' `apply_chat_template`, whose `tools`, `documents`, `add_generation_prompt`
    /// and other arguments go in `extra`.
    ///
    /// Only the template makes special tokens. Their text in a message or in `extra` stays text. A
    /// prompt far beyond `context` tokens is refused before it is encoded.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        extra: &Variables,
        context: usize,
    ) -> Result<Vec<u32>> {
        self.check(extra)?;
        let mut given = self.defaults.clone();
        given.extend(extra.clone());
        let template = match &self.for_tools {
            Some(for_tools) if given.get("tools").is_some_and(Value::is_array) => {
                for_tools.as_ref().map_err(|problem| Error::BadTemplate(problem.clone()))?
            }
            _ => &self.usual,
        };
        let messages = messages.iter().map(|message| fields_for(template, message));
        given.insert("messages".into(), messages.collect::<Result<_>>()?);
        let (prompt, stand_ins) = self.guard.render(template, &given, &self.tokens)?;
        tokenizer.check_length(&stand_ins.reveal(&prompt), context)?;
        tokenizer.encode_marked(&prompt, &|letter| stand_ins.original(letter))
    }

    fn check(&self, arguments: &Variables) -> Result<()> {
        for (name, value) in arguments {
            let is_objects = value.as_array().is_some_and(|all| all.iter().all(Value::is_object));
            let problem = match &**name {
                "messages" => "cannot be set, since it holds the conversation",
                _ if self.tokens.contains_key(name) => "cannot be set, since it is the tokenizer's",
                "continue_final_message" if *value != false => "is not supported",
                "add_generation_prompt" if !value.is_boolean() => "must be true or false",
                "tools" | "documents" if !is_objects && !value.is_null() => {
                    "must be a list of objects"
                }
                _ => continue,
            };
            return Err(Error::BadTemplateArgument { name: name.clone(), problem });
        }
        Ok(())
    }
}

/// Many templates leave out a message whose role they do not know, and say nothing.
fn fields_for(template: &Jinja, message: &Message) -> Result<Value> {
    let (mut fields, role) = (message.fields(), message.role());
    if !template.mentions(role) {
        if role == "developer" {
            fields.insert("role".into(), "system".into());
        } else if !Role::is_known(role) {
            return Err(Error::MessagesRefused(format!("it has no role {role:?}")));
        }
    }
    Ok(fields.into())
}

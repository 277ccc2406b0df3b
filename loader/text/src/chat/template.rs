//! Turns messages into the prompt for the next answer.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::guard::Guard;
use super::jinja::Jinja;
use super::stand_ins::StandIns;
use super::{Message, Reasoning, Role, ToolSyntax, Variables, reasoning, tool_syntax};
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

/// It marks where the final message ends in the prompt, as in transformers. Its space shows whether
/// the template trims the message.
const FINAL_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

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
    reasoning_tags: Option<reasoning::Tags>,
    /// Found on first use, to keep a load quick.
    tool_syntax: Arc<OnceLock<Option<ToolSyntax>>>,
}

impl ChatTemplate {
    /// `given` is a file, or the name of a built-in template. Otherwise it is the model's own, or one
    /// that suits its tokenizer. `arguments` hold for every [`Self::encode`] that lacks them.
    pub fn require(
        given: Option<&Path>,
        arguments: Option<Variables>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let mut template = Self::find(given, tokenizer)?.ok_or(Error::NoTemplate)?;
        arguments.iter().try_for_each(|arguments| template.check(arguments))?;
        template.defaults.extend(arguments.unwrap_or_default());
        Ok(template)
    }

    fn find(given: Option<&Path>, tokenizer: &Tokenizer) -> Result<Option<Self>> {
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
            reasoning_tags: [source]
                .into_iter()
                .chain(for_tools)
                .find_map(|it| reasoning::tags_of(it, tokenizer)),
            tool_syntax: Arc::default(),
        })
    }

    /// Whether tools make any difference to the prompt.
    pub fn takes_tools(&self) -> bool {
        self.for_tools.is_some() || self.usual.mentions("tools")
    }

    /// Whether the template has `word` as a name or a string, and so may depend on it.
    pub fn mentions(&self, word: &str) -> bool {
        let for_tools = self.for_tools.iter().flatten();
        for_tools.chain([&self.usual]).any(|template| template.mentions(word))
    }

    /// `None` if the template shows no tools, or writes a call in another way.
    pub fn tool_syntax(&self) -> Option<ToolSyntax> {
        *self.tool_syntax.get_or_init(|| {
            let (messages, tools) = tool_syntax::probe();
            let messages: Vec<Message> = serde_json::from_value(messages).ok()?;
            let (prompt, stand_ins) =
                self.render(&messages, &[("tools".into(), tools)].into()).ok()?;
            let has_channels = self.reasoning_tags == Some(reasoning::CHANNELS);
            ToolSyntax::shown_by(&stand_ins.reveal(&prompt))
                .filter(|&it| (it == ToolSyntax::Harmony) == has_channels)
        })
    }

    /// Brings a history with tool calls, as OpenAI's API takes it, into the form that the template
    /// takes. One whose calls the template would leave out is refused.
    pub fn adapt_calls(
        &self,
        messages: Vec<Message>,
        extra: &mut Variables,
    ) -> Result<Vec<Message>> {
        if messages.iter().all(|message| message.calls().is_empty()) {
            return Ok(messages);
        } else if !self.mentions("tool_calls") {
            return Err(Error::MessagesRefused("it has no place for tool calls".into()));
        } else if !self.usual.mentions("tool_calls") {
            // This chooses the template for tools.
            extra.entry("tools".into()).or_insert(Value::Array(Vec::new()));
        }
        Ok(match self.tool_syntax() {
            Some(syntax) => syntax.adapt(messages),
            None => messages,
        })
    }

    /// If the answer to `prompt` may start with reasoning. `begun` is the message that it continues.
    pub fn reasoning(
        &self,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        begun: &str,
    ) -> Option<Reasoning> {
        Reasoning::after(self.reasoning_tags?, tokenizer, prompt, begun)
    }

    /// As transformers' `apply_chat_template`, whose `tools`, `documents`, `add_generation_prompt`,
    /// `continue_final_message` and other arguments go in `extra`.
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
        let (prompt, stand_ins) = self.render(messages, extra)?;
        tokenizer.check_length(&stand_ins.reveal(&prompt), context)?;
        tokenizer.encode_marked(&prompt, &|letter| stand_ins.original(letter))
    }

    fn render(&self, messages: &[Message], extra: &Variables) -> Result<(String, StandIns)> {
        self.check(extra)?;
        let mut given = self.defaults.clone();
        given.extend(extra.clone());
        let continues = given.remove("continue_final_message").is_some_and(|it| it == true);
        if continues {
            given.insert("add_generation_prompt".into(), false.into());
        }
        let template = match &self.for_tools {
            Some(for_tools) if given.get("tools").is_some_and(Value::is_array) => {
                for_tools.as_ref().map_err(|problem| Error::BadTemplate(problem.clone()))?
            }
            _ => &self.usual,
        };
        let messages = messages.iter().map(|message| fields_for(template, message));
        let mut messages = messages.collect::<Result<Vec<_>>>()?;
        if continues {
            match messages.last_mut().and_then(|last| last.get_mut("content")) {
                Some(Value::String(content)) => *content += FINAL_TAG,
                _ => return Err(Error::MessagesRefused("the last has no text to continue".into())),
            }
        }
        given.insert("messages".into(), messages.into());
        let (prompt, stand_ins) = self.guard.render(template, &given, &self.tokens)?;
        let prompt = if continues { before_final_tag(&prompt, &stand_ins)? } else { prompt };
        Ok((prompt, stand_ins))
    }

    fn check(&self, arguments: &Variables) -> Result<()> {
        let opens_answer = arguments.get("add_generation_prompt").is_some_and(|it| *it == true);
        for (name, value) in arguments {
            let is_objects = value.as_array().is_some_and(|all| all.iter().all(Value::is_object));
            let problem = match &**name {
                "messages" => "cannot be set, since it holds the conversation",
                _ if self.tokens.contains_key(name) => "cannot be set, since it is the tokenizer's",
                "add_generation_prompt" | "continue_final_message" if !value.is_boolean() => {
                    "must be true or false"
                }
                "continue_final_message" if *value == true && opens_answer => {
                    "cannot be true together with add_generation_prompt"
                }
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

fn before_final_tag(prompt: &str, stand_ins: &StandIns) -> Result<String> {
    let revealed = stand_ins.reveal(prompt);
    let Some(at) = revealed.rfind(FINAL_TAG.trim_end()) else {
        return Err(Error::MessagesRefused("it leaves out the text to continue".into()));
    };
    let (before, rest) = revealed.split_at(at);
    let kept = if rest.starts_with(FINAL_TAG) { before } else { before.trim_end() };
    Ok(prompt.chars().take(kept.chars().count()).collect())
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

//! Writes an answer's format as grammars in llguidance's dialect of Lark.

use std::thread;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::channels::{CHANNEL, CONSTRAIN, END, MESSAGE, START};
use super::marker::{ARGUMENTS, CALL_ID, Marker, literal};
use super::xml_call::FUNCTION;
use super::{AnswerFormat, Content, Function, Tools, cost, schema, xml_grammar};
use crate::{Constraint, Error, Result, Tokenizer, ToolSyntax};

/// Of one request's schemas together, as compact JSON.
const MOST_SCHEMA_BYTES: usize = 512 << 10;
/// What compiling one request's grammars may take.
const MOST_MEMORY_BYTES: usize = 256 << 20;
/// llguidance recurses for each property and each reference. Only the pages that it uses are taken.
const COMPILER_STACK: usize = 128 << 20;
/// A model that may write any amount of white space often writes nothing else.
const JSON_SPACE: &str = r"\x20|\r?\n[\x20\t]{0,32}";
const TERMINALS: &str = r#"
TEXT: /(?s:.+)/
NOT_AN_OBJECT: /\s*[^\s{](?s:.*)/
SPACE: /[ \n]{1,4}/
ID: /[a-zA-Z0-9]{9}/
"#;

impl AnswerFormat {
    /// About the most memory that [`Self::constraint`] takes, if the format is within the limits.
    pub fn constraint_bytes(&self) -> Result<usize> {
        let (tools, content) = self.constrained();
        let calls = tools.map_or(Ok(0), |tools| {
            let schemas = || tools.bound().map(|function| &function.parameters);
            let names: f64 =
                tools.functions.iter().map(|it| 4.0 * cost::of_literal(&it.name)).sum();
            let size = schemas().map(|it| it.to_string().len()).sum();
            within_limits(size, || {
                names + schemas().map(|it| tools.copies_of(it) * cost::of_schema(it)).sum::<f64>()
            })
        });
        let content = content.map_or(Ok(0), |content| match content {
            Content::Json(it) => within_limits(it.to_string().len(), || cost::of_schema(it)),
            Content::Choice(texts) => within_limits(json!(texts).to_string().len(), || {
                texts.iter().map(|it| cost::of_literal(it)).sum()
            }),
            Content::Regex(it) => within_limits(it.len(), || cost::of_pattern(it, false)),
        });
        Ok(calls.map_err(Error::BadTools)? + content.map_err(Error::BadFormat)?)
    }

    /// `None` if any answer will do.
    pub fn constraint(&self, tokenizer: &Tokenizer) -> Result<Option<Constraint>> {
        if self.constraint_bytes()? == 0 {
            return Ok(None);
        }
        let (writer, (tools, content)) = (Writer { format: self, tokenizer }, self.constrained());
        let compile = || {
            // Each has a grammar of its own, since a lexer cannot tell Llama's call from other JSON.
            let calls = tools.map(|tools| writer.compile_calls(tools)).transpose()?;
            let content = content.map(|content| writer.compile_content(content)).transpose()?;
            Ok(calls.into_iter().chain(content).reduce(Constraint::or))
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK);
            let compiler =
                compiler.spawn_scoped(scope, compile).map_err(Error::NoCompilerThread)?;
            compiler.join().unwrap_or(Err(Error::BadFormat("it could not be compiled".into())))
        })
    }

    /// The calls and the content, if they need a grammar.
    fn constrained(&self) -> (Option<&Tools>, Option<&Content>) {
        let tools = self.tools.as_ref().filter(|it| self.content.is_some() || it.needs_grammar());
        (tools, self.content.as_ref().filter(|_| tools.is_none_or(|it| !it.is_required)))
    }
}

impl Tools {
    /// Those whose arguments must fit their schema.
    fn bound(&self) -> impl Iterator<Item = &Function> {
        self.functions.iter().filter(|function| self.binds(function))
    }

    /// In XML, each property has a grammar of its own, with a copy of the definitions that it needs.
    fn copies_of(&self, schema: &Value) -> f64 {
        if self.syntax != ToolSyntax::Xml {
            return 1.0;
        }
        let properties = schema["properties"].as_object().into_iter().flatten();
        (2 + properties.filter(|it| xml_grammar::has_reference(it.1)).count()) as f64
    }

    fn needs_grammar(&self) -> bool {
        let is_strict = self.functions.iter().any(|function| function.is_strict);
        self.is_required || self.is_subset || !self.is_parallel || is_strict
    }
}

struct Writer<'a> {
    format: &'a AnswerFormat,
    tokenizer: &'a Tokenizer,
}

impl Writer<'_> {
    fn compile_content(&self, content: &Content) -> Result<Constraint> {
        let compile = || {
            let part = match content {
                Content::Json(schema) => json_grammar(schema.clone())?,
                Content::Choice(texts) => {
                    let choices = Vec::from_iter(texts.iter().map(|text| literal(text)));
                    GrammarWithLexer::from_lark(format!("start: ONE\nONE: {}", choices.join("|")))
                }
                Content::Regex(pattern) => GrammarWithLexer::from_regex(pattern),
            };
            let header = if self.has_channels() { self.header("final") } else { String::new() };
            self.compile(&format!("answer: {header} @part0"), vec![part])
        };
        compile().map_err(Error::BadFormat)
    }

    fn compile_calls(&self, tools: &Tools) -> Result<Constraint> {
        if tools.syntax == ToolSyntax::Harmony && !self.has_channels() {
            return Err(Error::BadTools(
                "this model cannot call them in a message that it continues".into(),
            ));
        }
        // The first part takes any arguments.
        let mut parts = vec![json_grammar(json!({"type": "object"})).map_err(Error::BadTools)?];
        let mut part = |schema| {
            parts.push(json_grammar(schema)?);
            Ok(format!("@part{}", parts.len() - 1))
        };
        let mut calls = Vec::new();
        for function in &tools.functions {
            let arguments = match (tools.syntax, tools.binds(function)) {
                (ToolSyntax::Xml, true) => xml_grammar::parameters(function, &mut part),
                (ToolSyntax::Xml, false) => Ok("any_parameters".into()),
                (_, true) => arguments_schema(function).and_then(&mut part),
                (_, false) => Ok("@part0".into()),
            };
            let arguments = arguments.map_err(|it| blame(function, &it))?;
            calls.push(format!("{} {arguments}", self.call_head(tools.syntax, &function.name)));
        }
        let rules = format!("{}\nfunction: {}", self.call_rules(tools), calls.join(" | "));
        self.compile(&rules, parts).map_err(|problem| {
            // llguidance does not say which part it refuses.
            let alone =
                |it| self.compile("answer: @part0", vec![json_grammar(arguments_schema(it)?)?]);
            let culprit = tools.bound().find_map(|it| Some(blame(it, &alone(it).err()?)));
            culprit.unwrap_or(Error::BadTools(problem))
        })
    }

    fn has_channels(&self) -> bool {
        self.format.reasoning.is_some_and(|it| it.has_channels())
    }

    fn marker(&self, text: &'static str) -> String {
        rule_for(Marker::new(text, self.tokenizer))
    }

    fn header(&self, channel: &str) -> String {
        format!("{} \"{channel}\" {}", self.marker(CHANNEL), self.marker(MESSAGE))
    }

    /// A whole message, and the start of the next.
    fn message(&self, channel: &str) -> String {
        format!(
            "{} TEXT? {} {} \"assistant\"",
            self.header(channel),
            self.marker(END),
            self.marker(START)
        )
    }

    /// From the name to the arguments.
    fn call_head(&self, syntax: ToolSyntax, name: &str) -> String {
        let key = match syntax {
            ToolSyntax::Mistral => return format!("{} before_arguments", literal(name)),
            ToolSyntax::Xml => return literal(&format!("{name}>\n")),
            ToolSyntax::Harmony => {
                let [to, after_channel] =
                    ["", "commentary"].map(|it| literal(&format!("{it} to=functions.{name}")));
                let channel = self.marker(CHANNEL);
                return format!(
                    "({to} {channel} \"commentary\" | {channel} {after_channel}) before_arguments"
                );
            }
            ToolSyntax::Llama3 => "parameters",
            ToolSyntax::Hermes | ToolSyntax::MistralList => "arguments",
        };
        literal(&format!(r#"{name}", "{key}": "#))
    }

    fn call_rules(&self, tools: &Tools) -> String {
        let opening = Marker::opening(tools.syntax, self.tokenizer);
        let open = opening.map(rule_for).unwrap_or_default();
        let close = Marker::closing(tools.syntax, self.tokenizer).map(rule_for).unwrap_or_default();
        let [id, arguments, constrain, message] =
            [CALL_ID, ARGUMENTS, CONSTRAIN, MESSAGE].map(|it| self.marker(it));
        let (object, id_field) = (literal(r#"{"name": ""#), literal(r#", "id": ""#));
        let more =
            |rule: &str| if tools.is_parallel { format!("({rule})*") } else { String::new() };
        // `calls` follows the first marker.
        let calls = match tools.syntax {
            ToolSyntax::Hermes => format!(
                "calls: call {}\ncall: \"\\n\"? {object} function \"}}\" \"\\n\"? {close}",
                more(&format!("SPACE? {open} call"))
            ),
            ToolSyntax::Xml => format!(
                "calls: call {}\ncall: \"\\n\"? \"{}\" function \"{}\" \"\\n\"? {close}{}",
                more(&format!("SPACE? {open} call")),
                FUNCTION[0],
                FUNCTION[1],
                xml_grammar::RULES
            ),
            ToolSyntax::Harmony => format!(
                "calls: function\nbefore_arguments: ((\" \" | \" \"? {constrain}) \"json\")? {message}"
            ),
            ToolSyntax::Llama3 => format!("calls: {object} function \"}}\""),
            ToolSyntax::MistralList => format!(
                "calls: \" \"? \"[\" call {} \"]\"\n\
                 call: {object} function ({id_field} ID \"\\\"\")? \"}}\"",
                more("\", \" call")
            ),
            ToolSyntax::Mistral => format!(
                "calls: function {}\nbefore_arguments: ({id} ID)? {arguments}",
                more(&format!("{open} function"))
            ),
        };
        let may_write = !tools.is_required && self.format.content.is_none();
        let answer = match opening {
            None if self.has_channels() && may_write => {
                format!(
                    "answer: ({})? calls | {} TEXT?",
                    self.message("commentary"),
                    self.header("final")
                )
            }
            Some(opening) if tools.syntax != ToolSyntax::Llama3 && may_write => {
                format!("answer: TEXT? | lead calls\n{}", text_up_to("lead", opening))
            }
            Some(_) if tools.syntax != ToolSyntax::Llama3 => format!("answer: {open} calls"),
            _ => {
                let tag = opening.map(|_| format!("{open}?")).unwrap_or_default();
                format!("answer: {tag} calls {}", if may_write { "| NOT_AN_OBJECT?" } else { "" })
            }
        };
        format!("{answer}\n{calls}")
    }

    /// `rules` define `answer`, and name each of `parts` by its place.
    fn compile(&self, rules: &str, parts: Vec<GrammarWithLexer>) -> Result<Constraint, String> {
        let start = match self.format.reasoning {
            None => "start: answer".into(),
            Some(_) if self.has_channels() => {
                format!("start: ({})* answer", self.message("analysis"))
            }
            Some(reasoning) => {
                let [opening, closing] = reasoning.tags.map(|it| Marker::new(it, self.tokenizer));
                let start = match opening.token {
                    _ if reasoning.has_begun => "start: thought SPACE? answer".into(),
                    Some(_) => format!("start: ({} thought SPACE?)? answer", rule_for(opening)),
                    // A lazy lexeme ends at once, where TEXT would go on through the marker.
                    None => format!(
                        "start: (opening thought SPACE?)? answer\nopening[lazy]: SPACE? {}",
                        rule_for(opening)
                    ),
                };
                format!("{start}\n{}", text_up_to("thought", closing))
            }
        };
        let has_json = parts.iter().any(|part| part.json_schema.is_some());
        let main = GrammarWithLexer::from_lark(format!("{start}\n{rules}{TERMINALS}"));
        let named = |(at, part)| GrammarWithLexer { name: Some(format!("part{at}")), ..part };
        let grammars = [main].into_iter().chain(parts.into_iter().enumerate().map(named)).collect();
        Constraint::new(TopLevelGrammar { grammars, max_tokens: None }, has_json, self.tokenizer)
    }
}

fn rule_for(marker: Marker) -> String {
    marker.token.map_or_else(|| literal(marker.text), |token| format!("<[{token}]>"))
}

/// Defines `name` as any text and then the marker.
fn text_up_to(name: &str, marker: Marker) -> String {
    let lazy = if marker.token.is_none() { "[lazy]" } else { "" };
    format!("{name}{lazy}: TEXT? {}", rule_for(marker))
}

/// Gives the memory that a format of `size` bytes takes.
fn within_limits(size: usize, estimate: impl FnOnce() -> f64) -> Result<usize, String> {
    if size > MOST_SCHEMA_BYTES {
        return Err(format!("it has {size} bytes, and the limit is {MOST_SCHEMA_BYTES}"));
    }
    let (memory, limit) = (cost::GRAMMAR_BYTES + estimate(), MOST_MEMORY_BYTES >> 20);
    match memory <= MOST_MEMORY_BYTES as f64 {
        true => Ok(memory as usize),
        false => Err(format!("its grammar would take more memory than the limit of {limit} MiB")),
    }
}

fn blame(function: &Function, problem: &str) -> Error {
    Error::BadTools(format!("in the parameters of {}: {problem}", function.name))
}

fn json_grammar(mut schema: Value) -> Result<GrammarWithLexer, String> {
    schema::check_limits(&schema)?;
    schema::simplify(&mut schema);
    let mut schema = match schema {
        Value::Object(fields) => fields,
        Value::Bool(true) => serde_json::Map::new(),
        _ => return Err("a schema must be an object".into()),
    };
    // A client's own options could turn a refusal into an answer that does not fit.
    schema.insert("x-guidance".into(), json!({"whitespace_pattern": JSON_SPACE}));
    Ok(GrammarWithLexer::from_json_schema(schema.into()))
}

/// JSON Schema allows properties that it does not list, but a function cannot take those.
fn arguments_schema(function: &Function) -> Result<Value, String> {
    const OPEN_ENDED: [&str; 6] =
        ["$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"];
    let mut schema = function.parameters.clone();
    let is_listed =
        |name: &Value| name.as_str().is_some_and(|it| !schema["properties"][it].is_null());
    let lists_all = schema["properties"].is_object()
        && schema["required"].as_array().is_none_or(|names| names.iter().all(is_listed))
        && OPEN_ENDED.iter().all(|&keyword| schema[keyword].is_null());
    if let Some(fields) = schema.as_object_mut() {
        if *fields.entry("type").or_insert("object".into()) != "object" {
            return Err("their type must be \"object\"".into());
        } else if lists_all {
            fields.entry("additionalProperties").or_insert(false.into());
        }
    }
    Ok(schema)
}

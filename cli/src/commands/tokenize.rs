//! `aotload tokenize`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aotload::{ErrorKind, LoadOptions};
use aotload_text::{Message, Tokenizer, TokenizerFiles, Variables, text_file};
use clap::Args;
use serde_json::{Map, Value, json};

use super::{print, print_json};
use crate::arguments::prompt::{PromptArguments, check_size};
use crate::arguments::template::TemplateArguments;
use crate::terminal::failure::with_help;
use crate::terminal::logging::log;

const MOST_TEXT_BYTES: u64 = 64 << 20;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload tokenize tokenizer.model --prompt \"Once upon a time\""
)]
pub struct Arguments {
    /// A tokenizer, its folder, or a package that has one
    tokenizer: PathBuf,

    #[command(flatten)]
    prompt: PromptArguments,

    /// A JSON list of messages, each with a role and any other fields, to put in the chat template
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    messages: Option<PathBuf>,

    /// A JSON list of tools, in OpenAI's form, to go with the messages
    #[arg(long, value_name = "FILE", requires = "messages", conflicts_with = "text")]
    tools: Option<PathBuf>,

    #[command(flatten)]
    template: TemplateArguments,

    /// Print one JSON object, with the tokens and the text that they decode to
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let tokenizer = tokenizer_at(&arguments.tokenizer)?;
    let limited = |text: String| check_size(&text, MOST_TEXT_BYTES).map(|()| text);
    let read = |file| limited(text_file::read(file)?);
    let tokens = match &arguments.messages {
        Some(file) => {
            let messages: Vec<Message> = serde_json::from_str(&read(file)?)
                .with_context(|| format!("{} is not a list of messages", file.display()))?;
            let template = arguments.template.require(&tokenizer)?;
            let mut extra = Variables::new();
            if let Some(file) = &arguments.tools {
                let tools: Vec<Map<String, Value>> = serde_json::from_str(&read(file)?)
                    .with_context(|| format!("{} is not a list of tools", file.display()))?;
                if !tools.is_empty() && !template.takes_tools() {
                    log("note: the chat template has no place for tools, so the prompt lacks them");
                }
                extra.insert("tools".into(), tools.into());
            }
            template.encode(&tokenizer, &messages, &extra, usize::MAX)?
        }
        None => {
            let tokens = tokenizer.encode(&limited(arguments.prompt.text()?)?)?;
            if let Some(warning) = tokenizer.doubled_beginning(&tokens) {
                log(format_args!("note: {warning}"));
            }
            tokens
        }
    };
    if arguments.json {
        print_json(&json!({"tokens": tokens, "text": tokenizer.decode(&tokens)?}))
    } else {
        let ids = Vec::from_iter(tokens.iter().map(u32::to_string));
        print(&(ids.join(",") + "\n"))
    }
}

fn tokenizer_at(path: &Path) -> Result<Tokenizer> {
    const HELP: &str =
        "give a tokenizer.json or tokenizer.model, its folder, or a package of `aotload export`";
    let attachments = match LoadOptions::new().attachments(path) {
        Err(error) if matches!(error.kind(), ErrorKind::Io(_) | ErrorKind::NotAnArtifact(_)) => {
            Default::default()
        }
        outcome => outcome?,
    };
    let files = match TokenizerFiles::among(attachments, path)? {
        Some(packaged) => Ok(packaged),
        None if path.is_file() && path.extension().is_some_and(|it| it == "pt2" || it == "so") => {
            return Err(with_help(format!("{} holds no tokenizer", path.display()), HELP));
        }
        None => TokenizerFiles::read(path),
    };
    // The library's own help names flags that this command lacks.
    files.and_then(Tokenizer::new).map_err(|error| with_help(error.to_string(), HELP))
}

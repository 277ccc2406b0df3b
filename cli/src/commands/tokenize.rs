//! `aotload tokenize`

use std::path::PathBuf;

use anyhow::{Context, Result};
use aotload::LoadOptions;
use aotload_text::{Message, Tokenizer, TokenizerFiles, Variables, text_file};
use clap::Args;
use serde_json::json;

use super::{print, print_json};
use crate::prompt_arguments::PromptArguments;
use crate::template_arguments::TemplateArguments;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload tokenize tokenizer.model --prompt \"Once upon a time\""
)]
pub struct Arguments {
    /// A tokenizer, its folder, or a package that has one
    tokenizer: PathBuf,

    #[command(flatten)]
    prompt: PromptArguments,

    /// A JSON list of messages, each with a role and a content, to put in the chat template
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    messages: Option<PathBuf>,

    #[command(flatten)]
    template: TemplateArguments,

    /// Print one JSON object, with the tokens and the text that they decode to
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let path = &arguments.tokenizer;
    let packaged =
        TokenizerFiles::among(LoadOptions::new().attachments(path).unwrap_or_default(), path)?;
    let tokenizer = Tokenizer::new(packaged.map_or_else(|| TokenizerFiles::read(path), Ok)?)?;
    let tokens = match &arguments.messages {
        Some(file) => {
            let messages: Vec<Message> = serde_json::from_str(&text_file::read(file)?)
                .with_context(|| format!("{} is not a list of messages", file.display()))?;
            let template = arguments.template.require(&tokenizer)?;
            template.encode(&tokenizer, &messages, &Variables::new(), usize::MAX)?
        }
        None => tokenizer.encode(&arguments.prompt.text()?)?,
    };
    if arguments.json {
        print_json(&json!({"tokens": tokens, "text": tokenizer.decode(&tokens)?}))
    } else {
        let ids = Vec::from_iter(tokens.iter().map(u32::to_string));
        print(&(ids.join(",") + "\n"))
    }
}

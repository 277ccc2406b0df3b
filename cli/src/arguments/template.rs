//! Where a chat template comes from, and what it is told.

use std::path::PathBuf;

use aotload_engine::EngineOptions;
use aotload_text::{ChatTemplate, Error, Tokenizer, Variables};
use clap::Args;

#[derive(Args, Clone, Default)]
pub struct TemplateArguments {
    /// llama2, llama3, chatml or a Jinja file [default: the model's own, or the one that suits its tokenizer]
    #[arg(long, value_name = "NAME|FILE")]
    chat_template: Option<PathBuf>,

    /// Arguments for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Variables>,
}

fn json_object(text: &str) -> Result<Variables, String> {
    serde_json::from_str(text).map_err(|error| format!("it is not a JSON object: {error}"))
}

impl TemplateArguments {
    pub fn apply(&self, options: EngineOptions) -> EngineOptions {
        let options = self.chat_template.iter().fold(options, EngineOptions::chat_template);
        self.chat_template_kwargs
            .clone()
            .into_iter()
            .fold(options, EngineOptions::template_arguments)
    }

    pub fn require(&self, tokenizer: &Tokenizer) -> Result<ChatTemplate, Error> {
        ChatTemplate::require(
            self.chat_template.as_deref(),
            self.chat_template_kwargs.clone(),
            tokenizer,
        )
    }
}

//! Where a chat template comes from, and what it is told.

use std::path::PathBuf;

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
    pub fn find(&self, tokenizer: &Tokenizer) -> Result<Option<ChatTemplate>, Error> {
        let template = ChatTemplate::find(self.chat_template.as_deref(), tokenizer)?;
        match &self.chat_template_kwargs {
            Some(kwargs) => {
                template.ok_or(Error::NoTemplate)?.with_arguments(kwargs.clone()).map(Some)
            }
            None => Ok(template),
        }
    }

    pub fn require(&self, tokenizer: &Tokenizer) -> Result<ChatTemplate, Error> {
        self.find(tokenizer)?.ok_or(Error::NoTemplate)
    }
}

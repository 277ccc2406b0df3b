//! Where a chat template comes from.

use std::path::PathBuf;

use aotload_text::{ChatTemplate, Error, Tokenizer};
use clap::Args;

#[derive(Args, Default)]
pub struct TemplateArguments {
    /// llama2, llama3, chatml or a Jinja file [default: the model's own, or the one that suits its tokenizer]
    #[arg(long, value_name = "NAME|FILE")]
    chat_template: Option<PathBuf>,
}

impl TemplateArguments {
    pub fn find(&self, tokenizer: &Tokenizer) -> Result<Option<ChatTemplate>, Error> {
        ChatTemplate::find(self.chat_template.as_deref(), tokenizer)
    }

    pub fn require(&self, tokenizer: &Tokenizer) -> Result<ChatTemplate, Error> {
        self.find(tokenizer)?.ok_or(Error::NoTemplate)
    }
}

//! The user's messages: from a line editor, or else a line of stdin each.

use std::io::{self, IsTerminal};

use anyhow::Result;
use aotload_text::text_file::StdinLines;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

pub struct Reader {
    first: Option<String>,
    editor: Option<DefaultEditor>,
    lines: StdinLines,
}

impl Reader {
    pub fn new(first: Option<String>) -> Result<Self> {
        let editor = io::stdin().is_terminal().then(DefaultEditor::new).transpose()?;
        Ok(Self { first, editor, lines: StdinLines::default() })
    }

    pub fn is_interactive(&self) -> bool {
        self.editor.is_some()
    }

    /// `None` is the end of the input.
    pub fn next_message(&mut self) -> Result<Option<String>> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        let Some(editor) = &mut self.editor else { return Ok(self.lines.next().transpose()?) };
        match editor.readline(">>> ") {
            Ok(line) => {
                editor.add_history_entry(&line)?;
                Ok(Some(line))
            }
            Err(ReadlineError::Interrupted) => Ok(Some("/help".into())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

//! The user's messages: from a line editor, or else a line of stdin each.

use std::io::{self, IsTerminal};

use anyhow::Result;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

pub struct Reader {
    first: Option<String>,
    editor: Option<DefaultEditor>,
}

impl Reader {
    pub fn new(first: Option<String>) -> Result<Self> {
        Ok(Self { first, editor: io::stdin().is_terminal().then(DefaultEditor::new).transpose()? })
    }

    pub fn is_interactive(&self) -> bool {
        self.editor.is_some()
    }

    /// `None` is the end of the input.
    pub fn next_message(&mut self) -> Result<Option<String>> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        let Some(editor) = &mut self.editor else {
            let line = io::stdin().lines().next().transpose()?;
            return Ok(line.map(|line| line.trim_start_matches('\u{feff}').into()));
        };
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

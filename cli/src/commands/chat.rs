//! `aotload chat`

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::print;
use crate::chat::{ChatTemplate, Conversation, Message, TemplateArguments, Variables};
use crate::crash::Interruption;
use crate::failure::tell;
use crate::generation::{self, Generated, Request, Reuse, Sampler, StopReason};
use crate::language_arguments::LanguageArguments;

const HINT: &str =
    "/reset forgets the conversation, Ctrl-C ends an answer, and /exit or Ctrl-D leaves";

#[derive(Args)]
#[command(after_help = "Example:\n  aotload chat model.pt2 --system \"Answer briefly.\"")]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    language: LanguageArguments,
}

#[derive(Args, Default)]
pub struct Options {
    /// The system prompt [default: the template's own, if it has one]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// The first message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// The most tokens in one answer [default: what the context has room for]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,

    /// Report the tokens and the speed of each answer
    #[arg(long)]
    stats: bool,

    /// torchchat has these two for every command
    #[arg(long, hide = true)]
    chat: bool,
    #[arg(long, hide = true)]
    num_samples: Option<u64>,

    #[command(flatten)]
    template: TemplateArguments,
}

impl Options {
    pub fn with_limit(max_new_tokens: usize) -> Self {
        Self { max_new_tokens: Some(max_new_tokens), ..Self::default() }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    converse(&arguments.language, &arguments.options)
}

pub fn converse(language: &LanguageArguments, options: &Options) -> Result<()> {
    if options.num_samples.is_some() {
        tell("note: --num-samples has no effect in a chat, and is ignored");
    }
    let (mut model, tokenizer) = language.load(true)?;
    let template = options.template.find(&tokenizer)?.ok_or_else(ChatTemplate::absent)?;
    let encode = |messages: &[Message]| template.encode(&tokenizer, messages, &Variables::new());
    let mut conversation = Conversation::new(options.system.clone(), model.context());
    let (mut sampler, mut reader) =
        (Sampler::new(&language.sampling), Reader::new(options.prompt.clone())?);
    let (report, context) = (model.load_report(), model.context());
    tell(format_args!(
        "{}, {} on {}, with a context of {context} tokens",
        model.name(),
        report.backend,
        report.device
    ));
    if reader.editor.is_some() {
        tell(HINT);
    }
    while let Some(question) = reader.next()? {
        match question.trim() {
            "/exit" | "/bye" | "/quit" => break,
            "" => continue,
            "/help" => {
                tell(HINT);
                continue;
            }
            "/reset" => {
                conversation.forget();
                tell("note: the conversation is forgotten");
                continue;
            }
            _ => {}
        }
        let (prompt, dropped) = match conversation.prompt_for(&question, encode) {
            Err(error) if reader.editor.is_some() => {
                tell(format_args!("error: {error:#}"));
                continue;
            }
            outcome => outcome?,
        };
        if dropped > 0 {
            let what = if dropped == 1 {
                "exchange is".into()
            } else {
                format!("{dropped} exchanges are")
            };
            tell(format_args!(
                "note: the context of {context} tokens is nearly full, so the oldest {what} forgotten"
            ));
        }
        let interruption = Interruption::await_one();
        let request = Request {
            tokenizer: Some(&tokenizer),
            stop_texts: &language.stop,
            reuse: Reuse::Everything,
            is_cancelled: &|| interruption.has_come(),
            ..Request::new(&prompt, options.max_new_tokens.unwrap_or(usize::MAX))
        };
        // SentencePiece starts an answer with a space.
        let mut has_begun = false;
        let generated = generation::generate(&mut model, &request, &mut sampler, |piece| {
            let piece = if has_begun { piece } else { piece.trim_start() };
            has_begun |= !piece.is_empty();
            print(piece)
        });
        print("\n")?;
        let generated = generated?;
        comment_on(&generated, options.stats);
        conversation.record(question, generated.text.trim_start().into());
    }
    Ok(())
}

fn comment_on(generated: &Generated, with_statistics: bool) {
    match generated.stop_reason {
        StopReason::Context => tell("note: the answer ends here, because the context is full"),
        StopReason::Length => tell("note: the answer ends here, at --max-new-tokens"),
        StopReason::Cancelled => tell("note: the answer was interrupted"),
        StopReason::Eos | StopReason::Stop => {}
    }
    if with_statistics {
        let Generated { prompt_len, reused_len, tokens, prefill, decode, .. } = generated;
        let (read, written) = (prompt_len - reused_len, tokens.len());
        let (prefill, decode) = (prefill.as_secs_f64(), decode.as_secs_f64());
        tell(format_args!(
            "reused {reused_len} tokens, read {read} in {prefill:.2} s, and wrote {written} in {decode:.2} s"
        ));
    }
}

/// Gives the user's messages: from a line editor, or else a line of stdin each.
struct Reader {
    first: Option<String>,
    editor: Option<DefaultEditor>,
}

impl Reader {
    fn new(first: Option<String>) -> Result<Self> {
        Ok(Self { first, editor: io::stdin().is_terminal().then(DefaultEditor::new).transpose()? })
    }

    fn next(&mut self) -> Result<Option<String>> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        let Some(editor) = &mut self.editor else {
            let line = io::stdin().lines().next().transpose()?;
            return Ok(line.map(|line| line.trim_start_matches('\u{feff}').into()));
        };
        match editor.readline(">>> ") {
            Ok(line) => Ok(editor.add_history_entry(&line).map(|_| Some(line))?),
            Err(ReadlineError::Interrupted) => Ok(Some("/help".into())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

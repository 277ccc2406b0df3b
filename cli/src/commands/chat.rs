//! `aotload chat`

use anyhow::Result;
use aotload_engine::{Completion, Engine, Piece, Request, Reuse, StopReason};
use aotload_text::{AnswerFormat, AnswerReader, Conversation, Message, Part, Variables};
use clap::Args;

use super::print;
use crate::arguments::language::{LanguageArguments, name_unless_given};
use crate::arguments::template::TemplateArguments;
use crate::process::crash::Interruption;
use crate::terminal::logging::log;
use crate::terminal::message_reader::Reader;
use crate::terminal::writing::write_one;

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
        log("note: --num-samples has no effect in a chat, and is ignored");
    }
    let mut engine = language.load(options.template.apply(language.options()?))?;
    let encoder = engine.encoder();
    let (tokenizer, template) = (encoder.tokenizer()?, encoder.template()?);
    name_unless_given(tokenizer, language.tokenizer_path.as_ref());
    let context = engine.context();
    let encode =
        |messages: &[Message]| template.encode(tokenizer, messages, &Variables::new(), context);
    let mut conversation = Conversation::new(options.system.clone(), context);
    let mut sampling = language.sampling();
    let mut reader = Reader::new(options.prompt.clone())?;
    log(format_args!("{}, with a context of {context} tokens", engine.description()));
    if reader.is_interactive() {
        log(HINT);
    }
    while let Some(question) = reader.next_message()? {
        match question.trim() {
            "/exit" | "/bye" | "/quit" => break,
            "" => continue,
            "/help" => {
                log(HINT);
                continue;
            }
            "/reset" => {
                conversation.forget();
                log("note: the conversation is forgotten");
                continue;
            }
            _ => {}
        }
        let (prompt, dropped) = match conversation.prompt_for(&question, encode) {
            Err(error) if reader.is_interactive() => {
                log(format_args!("error: {error:#}"));
                continue;
            }
            outcome => outcome?,
        };
        comment_on_forgetting(dropped, context);
        let reasoning = template.reasoning(tokenizer, &prompt, "").filter(|it| it.has_channels());
        let channels = reasoning.map(|_| {
            AnswerReader::new(&AnswerFormat { reasoning, ..AnswerFormat::default() }, tokenizer)
        });
        let mut request = language.request(prompt);
        (request.sampling, request.reuse) = (sampling.clone(), Reuse::Everything);
        request.max_new_tokens = options.max_new_tokens.unwrap_or(usize::MAX);
        let (generated, answer) = print_answer(&mut engine, request, channels)?;
        sampling.seed = Some(generated.seed.wrapping_add(1));
        comment_on(&generated, options.stats);
        conversation.record(question, answer);
    }
    Ok(())
}

/// Also gives what the conversation keeps of it. `channels` is for an answer in several messages.
fn print_answer(
    engine: &mut Engine,
    request: Request,
    mut channels: Option<AnswerReader>,
) -> Result<(Completion, String)> {
    let interruption = Interruption::await_one();
    let (mut answer, mut separator) = (String::new(), "");
    let mut show = |part| match part {
        Part::Reasoning(text) => {
            separator = "\n\n";
            print(&text)
        }
        Part::Content(text) => {
            // SentencePiece starts an answer with a space.
            let text = if answer.is_empty() { text.trim_start() } else { &text };
            answer += text;
            print(std::mem::take(&mut separator)).and_then(|()| print(text))
        }
        _ => Ok(()),
    };
    let on_piece = |piece: &Piece| match &mut channels {
        Some(reader) => reader.push(piece.token, &piece.text).into_iter().try_for_each(&mut show),
        None => show(Part::Content(piece.text.clone())),
    };
    let generated = write_one(engine, request, || interruption.has_come(), on_piece);
    channels.iter_mut().flat_map(AnswerReader::finish).try_for_each(show)?;
    print("\n")?;
    Ok((generated?.completion, answer))
}

fn comment_on_forgetting(exchanges: usize, context: usize) {
    let what = match exchanges {
        0 => return,
        1 => "exchange is".into(),
        _ => format!("{exchanges} exchanges are"),
    };
    log(format_args!(
        "note: the context of {context} tokens is nearly full, so the oldest {what} forgotten"
    ));
}

fn comment_on(generated: &Completion, with_statistics: bool) {
    match generated.stop_reason {
        StopReason::Context => log("note: the answer ends here, because the context is full"),
        StopReason::Length => log("note: the answer ends here, at --max-new-tokens"),
        StopReason::Cancelled => log("note: the answer was interrupted"),
        _ => {}
    }
    if with_statistics {
        let Completion { prompt_len, reused_len, tokens, prefill, decode, .. } = generated;
        let (read, written) = (prompt_len - reused_len, tokens.len());
        let (prefill, decode) = (prefill.as_secs_f64(), decode.as_secs_f64());
        log(format_args!(
            "reused {reused_len} tokens, read {read} in {prefill:.2} s, and wrote {written} in {decode:.2} s"
        ));
    }
}

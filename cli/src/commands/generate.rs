//! `aotload generate`

use std::io::{self, IsTerminal};

use anyhow::Result;
use aotload::MemoryMonitor;
use aotload_engine::{Engine, Prompt, Request, Reuse, TokenizerNeed};
use clap::Args;

use super::{chat, print, print_json};
use crate::arguments::language::LanguageArguments;
use crate::arguments::profile::ProfileArguments;
use crate::arguments::prompt::PromptArguments;
use crate::report::GenerateReport;
use crate::terminal::logging::log;
use crate::terminal::writing::{Written, write_one};

#[derive(Args)]
#[command(after_help = "Example:\n  aotload generate model.pt2 --prompt \"Once upon a time\"")]
pub struct Arguments {
    #[command(flatten)]
    prompt: PromptArguments,

    /// The prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,5,9", value_delimiter = ',', value_parser = token_id, allow_hyphen_values = true, conflicts_with = "text")]
    prompt_ids: Option<Vec<i64>>,

    /// How many tokens to generate; 0 loads and reports without running the model
    #[arg(long, value_name = "N", default_value_t = 200)]
    max_new_tokens: usize,

    /// How many times to continue the prompt, each with the next seed
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "json", value_parser = clap::value_parser!(u64).range(1..))]
    num_samples: u64,

    /// Go on past an end-of-sequence token
    #[arg(long)]
    ignore_eos: bool,

    /// Print one JSON object, with the tokens, the text and the figures
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    profile: ProfileArguments,

    /// torchchat's way to say `aotload chat`
    #[arg(long, hide = true)]
    chat: bool,

    #[command(flatten)]
    language: LanguageArguments,
}

/// Any integer, so that one out of range is reported against the model's vocabulary.
fn token_id(text: &str) -> Result<i64, std::num::ParseIntError> {
    text.trim().parse()
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments { max_new_tokens, ref language, .. } = arguments;
    if arguments.chat {
        if arguments.prompt.is_given() || arguments.prompt_ids.is_some() {
            log("note: --chat reads its messages from stdin, and the prompt is ignored");
        }
        return chat::converse(language, &chat::Options::with_limit(max_new_tokens));
    }
    let monitor = MemoryMonitor::start();
    let will_run = max_new_tokens > 0;
    let text = arguments.prompt_ids.is_none().then(|| arguments.prompt.text()).transpose()?;
    let need = match text.is_some() || !language.stop.is_empty() {
        true => TokenizerNeed::Required,
        false => TokenizerNeed::Unused,
    };
    arguments.profile.check()?;
    let options =
        language.options()?.map_load_options(|it| it.profile(arguments.profile.is_given()));
    let mut engine = language.load(options.tokenizer_need(need).warm_up(will_run))?;
    // That of the warming up.
    engine.model().take_profile();
    // Freeing the tokenizer's many small strings would take longer than a few tokens.
    std::mem::forget(engine.encoder());
    let ids = arguments.prompt_ids.iter().flatten().map(|&id| engine.check_token(id));
    let prompt = match text.clone() {
        Some(text) => Prompt::Text(text),
        None => Prompt::Tokens(ids.collect::<Result<_, _>>()?),
    };
    let mut request = language.request(engine.encode(&prompt)?);
    (request.max_new_tokens, request.ignores_eos) = (max_new_tokens, arguments.ignore_eos);
    // Each sample reports the speed of its own prefill.
    request.reuse = Reuse::Nothing;
    // A person wants the whole sentence; a script wants only what is new.
    let shown_prompt = text.as_deref().filter(|_| will_run && io::stdout().is_terminal());
    for _ in 0..arguments.num_samples {
        let generated = if arguments.json {
            write_one(&mut engine, request.clone(), || false, |_| Ok(()))?
        } else {
            print_continuation(&mut engine, request.clone(), shown_prompt)?
        };
        request.sampling.seed = Some(generated.completion.seed.wrapping_add(1));
        let report = GenerateReport::new(&engine, generated, monitor.peaks());
        if arguments.json {
            print_json(&report)?;
        }
        log(&report);
    }
    arguments.profile.show(engine.model().take_profile().as_ref())
}

fn print_continuation(
    engine: &mut Engine,
    request: Request,
    shown_prompt: Option<&str>,
) -> Result<Written> {
    print(shown_prompt.unwrap_or_default())?;
    let mut has_printed = shown_prompt.is_some();
    let generated = write_one(
        engine,
        request,
        || false,
        |piece| {
            has_printed |= !piece.text.is_empty();
            print(&piece.text)
        },
    );
    // Also after an error, so that its message starts on a new line.
    let line_end = if has_printed { print("\n") } else { Ok(()) };
    let generated = generated?;
    line_end?;
    Ok(generated)
}

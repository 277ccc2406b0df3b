//! `aotload generate`

use std::io::{self, IsTerminal};

use anyhow::Result;
use aotload::MemoryMonitor;
use aotload_engine::{Generated, LanguageModel, Request, Sampler};
use clap::Args;

use super::{chat, print, print_json};
use crate::language_arguments::LanguageArguments;
use crate::logging::log;
use crate::prompt_arguments::PromptArguments;
use crate::report::GenerateReport;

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
    let needs_tokenizer =
        text.is_some() || language.tokenizer_path.is_some() || !language.stop.is_empty();
    let (mut model, tokenizer) = if needs_tokenizer {
        let (model, tokenizer) = language.load(will_run)?;
        (model, Some(tokenizer))
    } else {
        (language.load_model(will_run)?, None)
    };
    let prompt = match (&text, &tokenizer) {
        (Some(text), Some(tokenizer)) => {
            tokenizer.check_length(text, model.context())?;
            tokenizer.encode(text)?.into_iter().map(i64::from).collect()
        }
        _ => arguments.prompt_ids.clone().unwrap_or_default(),
    };
    let prompt = model.check_prompt(&prompt)?;
    let request = Request {
        tokenizer: tokenizer.as_ref(),
        ignores_eos: arguments.ignore_eos,
        stop_texts: &language.stop,
        ..Request::new(&prompt, max_new_tokens)
    };
    // A person wants the whole sentence; a script wants only what is new.
    let shown_prompt = text.as_deref().filter(|_| will_run && io::stdout().is_terminal());
    let mut sampling = language.sampling();
    for _ in 0..arguments.num_samples {
        let mut sampler = Sampler::new(&sampling);
        let generated = if arguments.json {
            aotload_engine::generate(&mut model, &request, &mut sampler, |_| anyhow::Ok(()))?
        } else {
            print_continuation(&mut model, &request, &mut sampler, shown_prompt)?
        };
        let seed = sampler.seed();
        let report =
            GenerateReport::new(&model, generated, tokenizer.is_some(), seed, monitor.peaks());
        if arguments.json {
            print_json(&report)?;
        }
        log(&report);
        sampling.seed = Some(seed.wrapping_add(1));
    }
    // Freeing its many small strings would take longer than a few tokens.
    std::mem::forget(tokenizer);
    Ok(())
}

fn print_continuation(
    model: &mut LanguageModel,
    request: &Request,
    sampler: &mut Sampler,
    shown_prompt: Option<&str>,
) -> Result<Generated> {
    print(shown_prompt.unwrap_or_default())?;
    let mut has_printed = shown_prompt.is_some();
    let generated = aotload_engine::generate(model, request, sampler, |piece| {
        has_printed = true;
        print(piece)
    });
    // Also after an error, so that its message starts on a new line.
    let line_end = if has_printed { print("\n") } else { Ok(()) };
    let generated = generated?;
    line_end?;
    Ok(generated)
}

//! `aotload generate`

use std::io::{self, IsTerminal};

use anyhow::Result;
use aotload::MemoryMonitor;
use clap::Args;

use super::{chat, print};
use crate::failure::tell;
use crate::generation::{self, Request, Sampler};
use crate::language_arguments::LanguageArguments;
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
        return chat::converse(language, &chat::Options::with_limit(max_new_tokens));
    }
    let (monitor, will_run) = (MemoryMonitor::start(), max_new_tokens > 0);
    let text = arguments.prompt_ids.is_none().then(|| arguments.prompt.text()).transpose()?;
    let needs_text =
        text.is_some() || language.tokenizer_path.is_some() || !language.stop.is_empty();
    let (mut model, tokenizer) = match needs_text {
        true => language.load(will_run).map(|(model, tokenizer)| (model, Some(tokenizer)))?,
        false => (language.load_model()?, None),
    };
    if will_run {
        model.prepare()?;
    }
    let prompt = match text.as_ref().zip(tokenizer.as_ref()) {
        Some((text, tokenizer)) => tokenizer.encode(text)?.into_iter().map(i64::from).collect(),
        None => arguments.prompt_ids.clone().unwrap_or_default(),
    };
    let prompt = model.check_prompt(&prompt)?;
    let request = Request {
        tokenizer: tokenizer.as_ref(),
        ignores_eos: arguments.ignore_eos,
        stop_texts: &language.stop,
        ..Request::new(&prompt, max_new_tokens)
    };
    let mut sampling = language.sampling.clone();
    for _ in 0..arguments.num_samples {
        let (mut sampler, mut has_printed) = (Sampler::new(&sampling), false);
        let mut stream = |piece: &str| {
            has_printed |= !arguments.json;
            if arguments.json { Ok(()) } else { print(piece) }
        };
        // A person wants the whole sentence; a script wants only what is new.
        if let Some(text) = text.as_ref().filter(|_| will_run && io::stdout().is_terminal()) {
            stream(text)?;
        }
        let generated = generation::generate(&mut model, &request, &mut sampler, stream);
        // Also after an error, so that its message starts on a new line.
        let ended = if has_printed { print("\n") } else { Ok(()) };
        let (seed, peaks) = (sampler.seed(), monitor.peaks());
        let report = GenerateReport::new(&model, generated?, tokenizer.is_some(), seed, peaks);
        ended?;
        if arguments.json {
            print(&(serde_json::to_string(&report)? + "\n"))?;
        }
        tell(&report);
        sampling.seed = Some(seed.wrapping_add(1));
    }
    // Freeing its many small strings would take longer than a few tokens.
    std::mem::forget(tokenizer);
    Ok(())
}

//! `aotload perplexity`

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use aotload::LoadOptions;
use aotload_engine::{Engine, TokenizerNeed};
use aotload_text::{Tokenizer, TokenizerFiles, text_file};
use clap::Args;

use super::{print, print_json};
use crate::arguments::artifact::LoadArguments;
use crate::arguments::language::{engine_options, name_unless_given};
use crate::arguments::prompt::check_size;
use crate::report::Scores;
use crate::terminal::logging::log;
use crate::terminal::progress::TokenBar;

/// Millions of tokens, which take hours to score.
const MOST_TEXT_BYTES: u64 = 16 << 20;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload perplexity int4.pt2 --prompt-file text.txt --against bf16.pt2"
)]
pub struct Arguments {
    /// The text to score, or - for stdin
    #[arg(long, value_name = "FILE")]
    prompt_file: PathBuf,

    /// A model to compare with, such as the same one unquantized
    #[arg(long, value_name = "ARTIFACT")]
    against: Option<PathBuf>,

    /// A longer text is scored in windows of this many tokens, or of the model's context if that is less
    #[arg(long, value_name = "N", default_value_t = 2048, value_parser = clap::value_parser!(u32).range(2..))]
    window: u32,

    /// A tokenizer.json or tokenizer.model, or its folder [default: the package's own, or the one beside it]
    #[arg(long, value_name = "PATH")]
    tokenizer_path: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    load: LoadArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (mut load, against) = (arguments.load.clone(), &arguments.against);
    // Both models are loaded at once.
    load.memory = load.memory.map(|all| if against.is_some() { all / 2 } else { all });
    let text = text_file::read(&arguments.prompt_file)?;
    check_size(&text, MOST_TEXT_BYTES)?;
    let given = arguments.tokenizer_path.as_ref();
    let mut engine = load.load_engine(load.artifact(), engine_options(load.options()?, given))?;
    let tokenizer = Arc::clone(engine.encoder().tokenizer()?);
    name_unless_given(&tokenizer, given);
    let tokens = tokenizer.encode(&text)?;
    ensure!(tokens.len() > 1, "the text must have at least two tokens");
    tokenizer.doubled_beginning(&tokens).inspect(|note| log(format_args!("warning: {note}")));

    let reference = against.as_deref().map(|path| {
        let options = engine_options(load.options_for_another()?, None);
        let reference = load.load_engine(path, options.tokenizer_need(TokenizerNeed::Unused))?;
        let own = TokenizerFiles::among(LoadOptions::new().attachments(path)?, path)?;
        let own_tokens = own.map(|files| Tokenizer::new(files)?.encode(&text)).transpose()?;
        ensure!(
            reference.vocabulary() == engine.vocabulary()
                && own_tokens.is_none_or(|it| it == tokens),
            "{} and {} have different vocabularies, so their logits cannot be compared",
            load.artifact().display(),
            path.display()
        );
        Ok(reference)
    });
    let mut reference = reference.transpose()?;

    let contexts = reference.iter().chain([&engine]).map(Engine::context);
    let window = contexts.fold(arguments.window as usize, usize::min);
    let beginning = tokenizer.encode("")?.first().copied().filter(|it| *it == tokens[0]);
    let (mut scores, bar) = (Scores::default(), TokenBar::new(tokens.len() - 1));
    for (window, unscored) in windows(&tokens, beginning, window) {
        let mut theirs =
            reference.as_mut().map(|it| it.distributions(window.clone())).transpose()?;
        for (at, ours) in engine.distributions(window.clone())?.enumerate() {
            let (ours, theirs) = (ours?, theirs.as_mut().and_then(Iterator::next).transpose()?);
            if at + 1 >= unscored {
                scores.add(window[at + 1], &ours, theirs.as_deref());
                bar.advance();
            }
        }
    }
    drop(bar);
    let report = scores.report();
    if arguments.json { print_json(&report) } else { print(&format!("{report}\n")) }
}

/// Each window, and how many of its tokens only lead in. Every token but the first is scored once.
/// Models that were trained with a `beginning` fail without one, so each window gets it.
fn windows(tokens: &[u32], beginning: Option<u32>, len: usize) -> Vec<(Vec<u32>, usize)> {
    let (mut all, mut scored) = (Vec::new(), 1);
    while scored < tokens.len() {
        let mut window = Vec::from_iter(beginning.filter(|_| scored > 1 && len > 2));
        let unscored = window.len() + 1;
        let end = tokens.len().min(scored + len.max(2) - unscored);
        window.extend(&tokens[scored - 1..end]);
        all.push((window, unscored));
        scored = end;
    }
    all
}

#[cfg(test)]
mod tests {
    use super::windows;

    #[test]
    fn each_token_is_scored_once_and_after_the_one_before_it() {
        let tokens = [0, 1, 2, 3, 4, 5, 6];
        assert_eq!(windows(&tokens, None, 4), [(vec![0, 1, 2, 3], 1), (vec![3, 4, 5, 6], 1)]);
        let expected = [(vec![0, 1, 2, 3], 1), (vec![0, 3, 4, 5], 2), (vec![0, 5, 6], 2)];
        assert_eq!(windows(&tokens, Some(0), 4), expected);
    }
}

//! `aotload generate`

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use aotload::{LoadOptions, MemoryMonitor};
use clap::Args;

use super::print;
use crate::failure::tell;
use crate::generation::{self, LanguageModel, Limits, Sampler, Sampling, TextStream, Tokenizer};
use crate::load_arguments::LoadArguments;
use crate::report::GenerateReport;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload generate model.so --tokenizer-path tokenizer.json --prompt \"Once upon a time\""
)]
pub struct Arguments {
    /// The text to continue
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "Hello, my name is",
        allow_hyphen_values = true
    )]
    prompt: String,

    /// The prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,5,9", value_delimiter = ',', value_parser = token_id, allow_hyphen_values = true, conflicts_with = "prompt")]
    prompt_ids: Option<Vec<i64>>,

    /// A tokenizer.json, or its folder [default for --prompt: the artifact's folder]
    #[arg(long, value_name = "PATH")]
    tokenizer_path: Option<PathBuf>,

    /// How many tokens to generate; 0 loads and reports without running the model
    #[arg(long, value_name = "N", default_value_t = 200)]
    max_new_tokens: usize,

    /// The most tokens of the prompt in one call, which bounds the working memory
    #[arg(long, value_name = "N", default_value_t = generation::PREFILL_CHUNK, value_parser = clap::value_parser!(u32).range(1..))]
    prefill_chunk: u32,

    /// Go on past an end-of-sequence token
    #[arg(long)]
    ignore_eos: bool,

    /// Print one JSON object, with the tokens, the text and the figures
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    sampling: Sampling,

    #[command(flatten)]
    load: LoadArguments,
}

/// Any integer, so that one out of range is reported against the model's vocabulary.
fn token_id(text: &str) -> Result<i64, std::num::ParseIntError> {
    text.trim().parse()
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let monitor = MemoryMonitor::start();
    // The artifact's own checks would refuse a single token. `LanguageModel` checks instead.
    let model = arguments.load.load(LoadOptions::new().check_inputs(false))?;
    let mut model = LanguageModel::new(model, arguments.load.artifact())?;
    model.set_prefill_chunk(arguments.prefill_chunk as usize);
    let tokenizer = arguments.tokenizer_path().map(|path| Tokenizer::open(&path)).transpose()?;
    let prompt = match (&arguments.prompt_ids, &tokenizer) {
        (None, Some(tokenizer)) => {
            tokenizer.encode(&arguments.prompt)?.into_iter().map(i64::from).collect()
        }
        (ids, _) => ids.clone().unwrap_or_default(),
    };
    if arguments.max_new_tokens > 0 {
        model.find_vocabulary()?;
    }
    if let (Some(tokenizer), Some(vocabulary)) = (&tokenizer, model.vocabulary()) {
        tokenizer.check_fits(vocabulary)?;
    }
    let prompt = model.check_prompt(&prompt)?;

    let limits = Limits {
        max_new_tokens: arguments.max_new_tokens,
        end_tokens: tokenizer
            .as_ref()
            .filter(|_| !arguments.ignore_eos)
            .map_or(&[], Tokenizer::end_tokens),
    };
    let mut sampler = Sampler::new(&arguments.sampling);
    let mut output = Output::start(arguments, tokenizer.as_ref(), &prompt)?;
    let generated = generation::generate(&mut model, &prompt, &limits, &mut sampler, |token| {
        output.push(token)
    });
    // Also after an error, so that its message starts on a new line.
    let text = output.finish();
    let report = GenerateReport::new(&model, generated?, text?, sampler.seed(), monitor.peaks());
    if arguments.json {
        print(&(serde_json::to_string(&report)? + "\n"))?;
    }
    tell(&report);
    Ok(())
}

impl Arguments {
    fn tokenizer_path(&self) -> Option<PathBuf> {
        let beside_artifact = || self.load.artifact().with_file_name(Tokenizer::FILE_NAME);
        self.tokenizer_path.clone().or_else(|| self.prompt_ids.is_none().then(beside_artifact))
    }
}

/// Collects the new text, and streams it unless the result is JSON. With no tokenizer, it streams ids.
struct Output<'a> {
    stream: Option<TextStream<'a>>,
    streaming: bool,
    text: String,
}

impl<'a> Output<'a> {
    fn start(
        arguments: &Arguments,
        tokenizer: Option<&'a Tokenizer>,
        prompt: &[u32],
    ) -> Result<Self> {
        let streaming = !arguments.json && arguments.max_new_tokens > 0;
        // A person wants the whole sentence; a script wants only what is new.
        if streaming && arguments.prompt_ids.is_none() && io::stdout().is_terminal() {
            print(&arguments.prompt)?;
        }
        let stream = tokenizer.map(|tokenizer| TextStream::after(tokenizer, prompt)).transpose()?;
        Ok(Self { stream, streaming, text: String::new() })
    }

    fn push(&mut self, token: u32) -> Result<()> {
        let piece = match &mut self.stream {
            Some(stream) => stream.push(token)?,
            None if self.text.is_empty() => token.to_string(),
            None => format!(",{token}"),
        };
        self.append(&piece)
    }

    fn append(&mut self, piece: &str) -> Result<()> {
        self.text += piece;
        if self.streaming { print(piece) } else { Ok(()) }
    }

    /// The whole text, if there is a tokenizer.
    fn finish(mut self) -> Result<Option<String>> {
        let rest = self.stream.take().map(TextStream::finish).transpose()?;
        self.append(rest.as_deref().unwrap_or_default())?;
        if self.streaming && !self.text.is_empty() {
            print("\n")?;
        }
        Ok(rest.map(|_| self.text))
    }
}

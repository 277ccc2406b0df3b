//! The arguments of every command that generates text.

use std::path::{Path, PathBuf};

use anyhow::Result;
use aotload::LoadOptions;
use aotload_engine::{Engine, EngineOptions, Request, Sampling, TokenizerNeed};
use aotload_text::Tokenizer;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use crate::arguments::artifact::LoadArguments;
use crate::arguments::loading::size;
use crate::arguments::sampling::SamplingArguments;
use crate::export::model_cache::ExportArguments;
use crate::terminal::logging::log;
use crate::torchchat;

const MODEL_HELP: &str = "A .so or .pt2 file or an unzipped .pt2; or a name on Hugging Face or a checkpoint's folder, which is exported once";

#[derive(Args, Clone)]
// torchchat's command lines name the model, and give the artifact too.
#[command(mut_group("ArtifactPath", |group| group.multiple(true)))]
#[command(mut_arg("artifact", |it| it.value_name("MODEL").help(MODEL_HELP)))]
pub struct LanguageArguments {
    /// A tokenizer.json or tokenizer.model, or its folder [default: the package's own, or the one beside it]
    #[arg(long, value_name = "PATH")]
    pub tokenizer_path: Option<PathBuf>,

    /// End before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,

    /// The most tokens of the prompt in one call, which bounds the working memory [default: 128, or for format 2 up to 2048 on a GPU and 1024 from storage]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub prefill_chunk: Option<u32>,

    /// The most memory for the KV cache of format 2 [default: a full context for each sequence, within a quarter of --memory, or half of what is left on a GPU]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub kv_memory: Option<u64>,

    /// Do not check guessed tokens side by side, which changes only the speed
    #[arg(long)]
    no_speculation: bool,

    #[command(flatten)]
    sampling: SamplingArguments,

    #[command(flatten)]
    pub load: LoadArguments,

    #[command(flatten)]
    pub export: ExportArguments,

    /// Where torchchat keeps its models [default: ~/.torchchat/model-cache]
    #[arg(long, value_name = "DIR", env = "TORCHCHAT_MODELDIR", help_heading = "From torchchat")]
    model_directory: Option<PathBuf>,

    /// Only tells the tokenizer's folder
    #[arg(long, value_name = "FILE", help_heading = "From torchchat")]
    checkpoint_path: Option<PathBuf>,

    /// The same as --prefill-chunk 1
    #[arg(long, help_heading = "From torchchat")]
    sequential_prefill: bool,

    #[command(flatten)]
    pub other_flags: torchchat::OtherFlags,
}

impl LanguageArguments {
    pub fn sampling(&self) -> Sampling {
        self.sampling.sampling()
    }

    /// With the sampling and the stop texts of the flags.
    pub fn request(&self, prompt: Vec<u32>) -> Request {
        let mut request = Request::new(prompt);
        (request.sampling, request.stop_texts) = (self.sampling(), self.stop.clone());
        request
    }

    /// For one sequence at a time, with a tokenizer.
    pub fn options(&self) -> Result<EngineOptions> {
        let seeded = self.sampling().seed.into_iter().fold(LoadOptions::new(), LoadOptions::seed);
        let chunk = if self.sequential_prefill {
            Some(1)
        } else {
            self.prefill_chunk.map(|it| it as usize)
        };
        let options = engine_options(self.load.options_over(seeded)?, self.tokenizer_path.as_ref());
        let options = self.kv_memory.into_iter().fold(options, EngineOptions::kv_memory);
        let directory = self.model_directory.as_deref();
        let torchchats = self.load.model_name().map(|name| torchchat::folder_of(name, directory));
        let checkpoints = self.checkpoint_path.as_ref().map(|it| it.with_file_name(""));
        let folders = torchchats.into_iter().chain(checkpoints);
        let options = chunk.into_iter().fold(options, EngineOptions::prefill_chunk);
        Ok(folders.fold(options, EngineOptions::tokenizer_folder).speculation(!self.no_speculation))
    }

    /// Exports the model first, if it must.
    pub fn load(&self, options: EngineOptions) -> Result<Engine> {
        self.other_flags.answer()?;
        self.load.export_on_demand(&self.export)?;
        Ok(self.load.load_engine(self.load.artifact(), options)?)
    }
}

pub fn engine_options(load: LoadOptions, tokenizer: Option<&PathBuf>) -> EngineOptions {
    let options = EngineOptions::new().load_options(load).parallel(1);
    tokenizer
        .into_iter()
        .fold(options.tokenizer_need(TokenizerNeed::Required), EngineOptions::tokenizer)
}

/// For a command with no report. A wrong tokenizer gives gibberish, and no other clue.
pub fn name_unless_given(tokenizer: &Tokenizer, given: Option<&PathBuf>) {
    // The name of a package's own is no path.
    if given.is_none() && Path::new(tokenizer.name()).exists() {
        log(format_args!("note: the tokenizer is {}", tokenizer.name()));
    }
}

//! The arguments of every command that generates text.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Result, anyhow};
use aotload::LoadOptions;
use aotload_engine::{Engine, EngineOptions, Request, Sampling};
use aotload_text::{Tokenizer, TokenizerFiles};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use crate::failure::with_help;
use crate::load_arguments::{LoadArguments, size};
use crate::logging::log;
use crate::model_cache::ExportArguments;
use crate::sampling_arguments::SamplingArguments;
use crate::torchchat;

const MODEL_HELP: &str = "A .so or .pt2 file or an unzipped .pt2; or a name on Hugging Face or a checkpoint's folder, which is exported once";

#[derive(Args, Clone)]
// torchchat's command lines name the model, and give the artifact too.
#[command(mut_group("Source", |group| group.multiple(true)))]
#[command(mut_arg("artifact", |it| it.value_name("MODEL").help(MODEL_HELP)))]
pub struct LanguageArguments {
    /// A tokenizer.json or tokenizer.model, or its folder [default: the package's own, or the one beside it]
    #[arg(long, value_name = "PATH")]
    pub tokenizer_path: Option<PathBuf>,

    /// End before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,

    /// The most tokens of the prompt in one call, which bounds the working memory
    #[arg(long, value_name = "N", default_value_t = aotload_engine::PREFILL_CHUNK, value_parser = clap::value_parser!(u32).range(1..))]
    pub prefill_chunk: u32,

    /// The most memory for the KV cache of format 2 [default: a full context for each sequence, within a quarter of what is available, or half of what is left on a GPU]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub kv_memory: Option<u64>,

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

    /// The model alone, for so many sequences at once. If it `will_run`, its weights begin to be read.
    pub fn load_model(&self, parallel: usize, will_run: bool) -> Result<Engine> {
        self.find_artifact()?;
        self.load_found(parallel, will_run)
    }

    fn find_artifact(&self) -> Result<()> {
        self.other_flags.answer()?;
        self.load.export_on_demand(&self.export)
    }

    fn load_found(&self, parallel: usize, will_run: bool) -> Result<Engine> {
        // The engine checks the inputs, and finds a static export by offering it several tokens.
        let options = LoadOptions::new().check_inputs(false);
        let model =
            self.load.load(self.sampling().seed.into_iter().fold(options, LoadOptions::seed))?;
        let chunk = if self.sequential_prefill { 1 } else { self.prefill_chunk as usize };
        let options = EngineOptions::new().load_options(self.load.options()?);
        let options = self.kv_memory.into_iter().fold(options, EngineOptions::kv_memory);
        let options = options.parallel(parallel).prefill_chunk(chunk);
        let mut engine = options.around(model, self.load.artifact())?;
        if will_run {
            engine.prepare()?;
        }
        Ok(engine)
    }

    /// The model with its tokenizer, which takes longer and so is read meanwhile.
    pub fn load(&self, parallel: usize, will_run: bool) -> Result<(Engine, Arc<Tokenizer>)> {
        self.find_artifact()?;
        self.load_found_with_tokenizer(parallel, will_run)
    }

    pub fn load_found_with_tokenizer(
        &self,
        parallel: usize,
        will_run: bool,
    ) -> Result<(Engine, Arc<Tokenizer>)> {
        thread::scope(|scope| {
            let read = || self.tokenizer();
            let reader = thread::Builder::new().spawn_scoped(scope, read);
            let mut engine = self.load_found(parallel, will_run)?;
            let tokenizer = Arc::new(match reader {
                Ok(reader) => reader.join().map_err(|_| anyhow!("the tokenizer cannot be read"))?,
                Err(_) => read(),
            }?);
            engine.set_tokenizer(Arc::clone(&tokenizer))?;
            Ok((engine, tokenizer))
        })
    }

    /// For a command with no report. A wrong tokenizer gives gibberish, and no other clue.
    pub fn name_if_found(&self, tokenizer: &Tokenizer) {
        name_unless_given(tokenizer, self.tokenizer_path.as_deref());
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(Tokenizer::new(self.tokenizer_files()?)?)
    }

    pub fn tokenizer_files(&self) -> Result<TokenizerFiles> {
        let directory = self.model_directory.as_deref();
        let torchchats = self.load.model_name().map(|name| torchchat::folder_of(name, directory));
        let checkpoints = self.checkpoint_path.as_ref().map(|it| it.with_file_name(""));
        let folders = Vec::from_iter(torchchats.into_iter().chain(checkpoints));
        find_tokenizer_files(&self.load, self.tokenizer_path.as_deref(), &folders)
    }
}

/// The one at `given`, or else the artifact's, which may lie in one of `folders`.
pub fn find_tokenizer(
    load: &LoadArguments,
    given: Option<&Path>,
    folders: &[PathBuf],
) -> Result<Tokenizer> {
    let tokenizer = Tokenizer::new(find_tokenizer_files(load, given, folders)?)?;
    name_unless_given(&tokenizer, given);
    Ok(tokenizer)
}

fn name_unless_given(tokenizer: &Tokenizer, given: Option<&Path>) {
    // The name of a package's own is no path.
    if given.is_none() && Path::new(tokenizer.name()).exists() {
        log(format_args!("note: the tokenizer is {}", tokenizer.name()));
    }
}

fn find_tokenizer_files(
    load: &LoadArguments,
    given: Option<&Path>,
    folders: &[PathBuf],
) -> Result<TokenizerFiles> {
    let options = EngineOptions::new().load_options(load.options()?);
    let options = given.into_iter().fold(options, EngineOptions::tokenizer);
    options.tokenizer_files(load.artifact(), folders)?.ok_or_else(|| {
        let places = String::from_iter(folders.iter().map(|it| format!(" or in {}", it.display())));
        with_help(
            format!("{} has no tokenizer, and none lies beside it{places}", load.artifact().display()),
            "give the model's tokenizer.json or tokenizer.model with --tokenizer-path; generate also takes token ids, with --prompt-ids",
        )
    })
}

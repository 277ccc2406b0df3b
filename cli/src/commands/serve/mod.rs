//! `aotload serve`

mod allocator;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aotload::LoadOptions;
use aotload_server::{Failure, Loader, ModelSettings, ModelSource, Prepared, Settings};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use crate::arguments::checks::CheckArguments;
use crate::arguments::language::LanguageArguments;
use crate::arguments::loading::{size, warn_of_costs};
use crate::arguments::template::TemplateArguments;
use crate::export::checkpoint;
use crate::process::crash::{self, Interruption, Suspect};
use crate::terminal::failure::with_help;
use crate::terminal::logging::log;

const EXAMPLES: &str = "\
Examples:
  aotload serve model.pt2 --port 8000
  aotload serve chat.pt2 resnet.so model_repository --memory 4GiB";

const DEVICE_MEMORY_HELP: &str =
    "The most that all models together may allocate on the GPU [default: all that is free]";

const MEMORY_HELP: &str =
    "The most host memory for the whole server [default: what is available, with no hard limit]";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("memory", |it| it.help(MEMORY_HELP)))]
#[command(mut_arg("device_memory", |it| it.help(DEVICE_MEMORY_HELP)))]
pub struct Arguments {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    port: u16,

    /// What clients must send as a bearer token, for all but the health probes
    #[arg(long, value_name = "KEY", env = "AOTLOAD_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// Let pages from this origin call the server, or from any with *; repeatable
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    cors_origin: Vec<String>,

    /// Answer requests for this name too, such as a proxy's, or for any with *; repeatable
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    allowed_host: Vec<String>,

    /// Unload a model that has had no request for this long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    idle_timeout: Option<u32>,

    /// Keep what a call with tensors writes to its model's buffers, for all clients, and keep that model loaded
    #[arg(long)]
    stateful: bool,

    /// What clients call the model, if there is only one
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Option<String>,

    #[command(flatten)]
    checks: CheckArguments,

    /// How many requests run side by side, for a package of format 2
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1024))]
    parallel: u16,

    /// How many requests may wait for each model
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue_size: usize,

    /// How many connections may be open. Further ones wait to be accepted
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,

    /// How long a client may take over a request's headers, again over its body, and to read more of a response
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    read_timeout: u32,

    /// The largest body of a request to OpenAI's routes
    #[arg(long, value_name = "SIZE", default_value = "2MiB", value_parser = size)]
    max_body_size: u64,

    /// The largest body of a request with tensors
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size)]
    max_tensor_body_size: u64,

    /// The most tokens in one answer, whatever a request asks for
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_new_tokens: Option<u32>,

    #[command(flatten)]
    template: TemplateArguments,

    #[command(flatten)]
    language: LanguageArguments,

    /// More models. Each, like the first, may also be a folder of artifacts or a Triton model repository
    #[arg(value_name = "MORE", conflicts_with = "dso_path", help_heading = None::<&str>)]
    more: Vec<PathBuf>,
}

/// As a browser sends it.
fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_host =
        |host: &str| host.bytes().all(|it| it.is_ascii_graphic() && !b"/*,".contains(&it));
    match text.split_once("://") {
        Some((scheme, host)) if is_host(scheme) && is_host(host) => {
            let usual_port = if scheme == "https" { ":443" } else { ":80" };
            Ok(text.strip_suffix(usual_port).unwrap_or(&text).into())
        }
        None if text == "*" => Ok(text),
        _ => Err("give one origin, such as https://example.com or http://localhost:3000, or *"),
    }
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_name = text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
    match text == "*" || is_name && !text.is_empty() {
        true => Ok(text.trim_end_matches('.').to_ascii_lowercase()),
        false => Err("give a name alone, such as models.example, with no scheme or port"),
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { host, port, language, .. } = arguments;
    let mut settings = arguments.settings()?;
    // Before the load, which can take a while.
    let listener = TcpListener::bind((host.as_str(), *port))
        .with_context(|| format!("cannot listen on port {port} of {host}"))?;
    let is_loopback = listener.local_addr()?.ip().is_loopback();
    // Other machines reach it by names that only the operator knows.
    if is_loopback || !arguments.allowed_host.is_empty() {
        let names = arguments.allowed_host.iter().cloned().chain([host.to_ascii_lowercase()]);
        settings.allowed_hosts = Some(names.collect());
    }
    if arguments.api_key.is_none() && !is_loopback {
        log("warning: other machines can reach this server, and it has no --api-key");
    }
    language.other_flags.answer()?;
    let sources = arguments.sources()?;
    arguments.check_flags(sources.len())?;
    if language.load.memory.is_some() {
        allocator::keep_little();
    }
    // Each load gets its own part of the budget.
    let mut language = language.clone();
    language.load.memory = None;
    let checked =
        language.sampling().seed.into_iter().fold(arguments.checks.options(), LoadOptions::seed);
    let loader = Loader {
        engine: arguments.template.apply(language.options()?).parallel(arguments.parallel.into()),
        model: language.load.options_over(checked)?,
        on_load: warn_of_costs,
        release_memory: allocator::release_free_pages,
    };
    crash::suspect(Suspect::Artifact);
    // A panic then fails the running requests, and not the process.
    crash::let_panics_unwind();
    let server =
        Prepared::new(sources, loader, settings, arguments.model_settings()).map_err(error_of)?;
    // tokio passes a signal on to the handler before its own, which would end the process.
    let _interruption = Interruption::await_one();
    Ok(server.serve(listener)?)
}

fn error_of(failure: Failure) -> anyhow::Error {
    match failure.help {
        Some(help) => with_help(failure.problem, help),
        None => anyhow!(failure.problem),
    }
}

impl Arguments {
    /// Whatever must be exported is exported now. No request ever starts that.
    fn sources(&self) -> Result<Vec<ModelSource>> {
        let (load, mut sources) = (&self.language.load, Vec::new());
        for given in [load.artifact()].into_iter().chain(self.more.iter().map(PathBuf::as_path)) {
            let exportable = Some(given).filter(|_| !load.has_dso_path());
            match self.language.export.package_for(exportable, &load.loading.device)? {
                Some(package) => {
                    sources.push(ModelSource::artifact(name_of_checkpoint(given), package))
                }
                None => {
                    let (found, options) =
                        (ModelSource::all_at(given).map_err(error_of)?, load.options()?);
                    sources.extend(found.into_iter().flat_map(|it| it.each_model(&options)));
                }
            }
        }
        Ok(sources)
    }

    fn check_flags(&self, model_count: usize) -> Result<()> {
        let loading = &self.language.load.loading;
        let for_one = [
            ("--weights", !loading.weights.is_empty()),
            ("--served-model-name", self.served_model_name.is_some()),
        ];
        for (flag, is_given) in for_one {
            ensure!(
                !is_given || model_count == 1,
                "{flag} is for one model, and there are {model_count}"
            );
        }
        ensure!(
            !loading.offload
                || self.language.load.memory.is_none()
                || loading.device_memory.is_some(),
            "--offload with --memory needs --device-memory, to know how much is offloaded"
        );
        Ok(())
    }

    fn settings(&self) -> Result<Settings> {
        // A key from a file often ends in a line break. The error must not show the key.
        let api_key = self.api_key.as_deref().map(|it| it.trim_start_matches('\u{feff}').trim());
        let can_be_sent = |key: &str| {
            !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic() || it == b' ')
        };
        ensure!(
            api_key.is_none_or(can_be_sent),
            "the API key must be one line of ASCII that is not empty, or no client could send it"
        );
        Ok(Settings {
            api_key: api_key.map(String::from),
            cors_origins: self.cors_origin.clone(),
            allowed_hosts: None,
            max_connections: self.max_connections as usize,
            read_timeout: Duration::from_secs(self.read_timeout.into()),
            body_limit: self.max_body_size as usize,
            tensor_body_limit: self.max_tensor_body_size as usize,
            max_new_tokens: self.max_new_tokens.map_or(usize::MAX, |it| it as usize),
            sampling: self.language.sampling(),
            stop_texts: self.language.stop.clone(),
        })
    }

    fn model_settings(&self) -> ModelSettings {
        let (language, loading) = (&self.language, &self.language.load.loading);
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let threads = loading.threads.map_or(cpus, usize::from);
        ModelSettings {
            memory: language.load.memory,
            device_memory: loading.device_memory,
            kv_memory: language.kv_memory,
            reserve: loading.reserve,
            most_body_bytes: self
                .max_tensor_body_size
                .saturating_mul(8)
                .max(self.max_body_size.saturating_mul(64)),
            offload: loading.offload,
            idle_timeout: self.idle_timeout.map(|it| Duration::from_secs(it.into())),
            trusts_inputs: self.checks.trust_inputs,
            is_stateful: self.stateful,
            parallel: self.parallel.into(),
            queue_size: self.queue_size,
            threads,
            lanes: cpus / threads,
            served_name: self.served_model_name.clone(),
        }
    }
}

/// Its package in the cache has a name that means nothing to a client.
fn name_of_checkpoint(given: &Path) -> String {
    let text = given.to_string_lossy();
    match given.canonicalize().ok().as_deref().and_then(Path::file_name) {
        Some(folder) => folder.to_string_lossy().into(),
        None => checkpoint::spelled_out(&text).unwrap_or(text.into()),
    }
}

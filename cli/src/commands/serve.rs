//! `aotload serve`

use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Context, Result};
use aotload_server::Settings;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use crate::crash::{self, Interruption};
use crate::language_arguments::LanguageArguments;
use crate::load_arguments::size;
use crate::logging::log;
use crate::template_arguments::TemplateArguments;

#[derive(Args)]
#[command(after_help = "Example:\n  aotload serve model.pt2 --port 8000")]
pub struct Arguments {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    port: u16,

    /// What clients must send as a bearer token, for all but /health
    #[arg(long, value_name = "KEY", env = "AOTLOAD_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,

    /// How many requests run side by side, for a package of format 2
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1024))]
    parallel: u16,

    /// How many requests may wait for those that are running
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue_size: usize,

    /// How many connections may be open. Further ones wait to be accepted
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,

    /// How long a client may take over a request's headers, and again over its body
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    read_timeout: u32,

    /// The largest body of a request
    #[arg(long, value_name = "SIZE", default_value = "2MiB", value_parser = size)]
    max_body_size: u64,

    /// The most tokens in one answer, whatever a request asks for
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_new_tokens: Option<u32>,

    #[command(flatten)]
    template: TemplateArguments,

    #[command(flatten)]
    language: LanguageArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { host, port, language, .. } = arguments;
    // Before the load, which can take a while.
    let listener = TcpListener::bind((host.as_str(), *port))
        .with_context(|| format!("cannot listen on port {port} of {host}"))?;
    if arguments.api_key.is_none() && !listener.local_addr()?.ip().is_loopback() {
        log("warning: other machines can reach this server, and it has no --api-key");
    }
    let (mut engine, tokenizer) = language.load(arguments.parallel.into(), true)?;
    if let Some(template) = arguments.template.find(&tokenizer)? {
        engine.set_chat_template(template);
    }
    let settings = Settings {
        api_key: arguments.api_key.clone(),
        queue_size: arguments.queue_size,
        max_connections: arguments.max_connections as usize,
        read_timeout: Duration::from_secs(arguments.read_timeout.into()),
        body_limit: arguments.max_body_size as usize,
        max_new_tokens: arguments.max_new_tokens.map_or(usize::MAX, |it| it as usize),
        sampling: language.sampling(),
        stop_texts: language.stop.clone(),
    };
    // A panic then fails the running requests, and not the process.
    crash::let_panics_unwind();
    // tokio passes a signal on to the handler before its own, which would end the process.
    let _interruption = Interruption::await_one();
    Ok(aotload_server::serve(listener, settings, engine)?)
}

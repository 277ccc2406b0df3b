//! `aotload cache`

use std::path::Path;

use anyhow::Result;
use aotload::ByteSize;
use clap::{Args, Subcommand};
use serde_json::json;

use super::{print, print_json};
use crate::export::checkpoint;
use crate::export::model_cache::store::{Entry, Store};
use crate::report::counted;
use crate::terminal::failure::with_help;
use crate::terminal::logging::log;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  aotload cache list\n  aotload cache clear HuggingFaceTB/SmolLM2-135M-Instruct"
)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show each package, with its revision, options and size.
    List {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Delete packages. PyTorch and the downloaded checkpoints stay.
    Clear {
        /// A name or a folder, as it was given to chat, generate or serve [default: all]
        model: Option<String>,
    },
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let store = Store::open()?;
    match &arguments.action {
        Action::List { json: true } => print_json(&json!({"models": store.entries()?})),
        Action::List { json: false } => list(&store.entries()?),
        Action::Clear { model } => clear(&store, model.as_deref()),
    }
}

fn list(entries: &[Entry]) -> Result<()> {
    if entries.is_empty() {
        log("the cache has no models");
        return Ok(());
    }
    let heading = ["MODEL", "REVISION", "OPTIONS", "SIZE"].map(String::from);
    let rows = Vec::from_iter([heading].into_iter().chain(entries.iter().map(row)));
    let [model, revision, options] =
        [0, 1, 2].map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |[a, b, c, size]: &[String; 4]| {
        format!("{a:model$}  {b:revision$}  {c:options$}  {size}\n")
    };
    print(&String::from_iter(rows.iter().map(line)))
}

fn row(entry: &Entry) -> [String; 4] {
    let (key, options) = (&entry.key, &entry.key.options);
    let revision = [key.revision.chars().take(8).collect()].into_iter().chain(entry.refs.clone());
    let words = [
        Some(options.dtype.clone()),
        options.quantize.clone(),
        options.gpu.clone(),
        options.context.map(|tokens| format!("{tokens} tokens")),
        (!entry.is_for_this_cpu()).then(|| "another CPU".into()),
    ];
    [
        key.model.clone(),
        Vec::from_iter(revision).join(" "),
        Vec::from_iter(words.into_iter().flatten()).join(", "),
        ByteSize(entry.bytes).to_string(),
    ]
}

fn clear(store: &Store, model: Option<&str>) -> Result<()> {
    let mut entries = store.entries()?;
    let folders = match model {
        None => store.folders()?,
        Some(model) => {
            entries.retain(|entry| is_called(entry, model));
            if entries.is_empty() {
                let problem = format!("the cache has no package of {model}");
                return Err(with_help(problem, "`aotload cache list` shows what it has"));
            }
            entries.iter().map(|entry| entry.folder().into()).collect()
        }
    };
    for folder in folders {
        if !store.remove(&folder)? {
            log(format_args!("note: {} stays, since an export is writing it", folder.display()));
        }
    }
    entries.retain(|entry| !entry.path.exists());
    let bytes = ByteSize(entries.iter().map(|entry| entry.bytes).sum());
    print(&format!("deleted {}, {bytes}\n", counted(entries.len(), "package")))
}

/// A folder may have been deleted since.
fn is_called(entry: &Entry, model: &str) -> bool {
    let known = &entry.key.model;
    if known.starts_with('/') {
        let path = Path::new(model).canonicalize().or_else(|_| std::path::absolute(model));
        return path.is_ok_and(|path| path == Path::new(known));
    }
    known.eq_ignore_ascii_case(checkpoint::spelled_out(model).as_deref().unwrap_or(model))
}

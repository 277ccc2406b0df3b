//! The command and the library, on real artifacts.

mod against_torch;
mod answers;
mod bad_artifacts;
mod bad_requests;
mod bench;
mod changed_file;
mod chat;
mod command;
mod completions;
mod exported;
mod fixtures;
mod generate;
mod gpu;
mod inputs;
mod inspect;
mod library;
mod libtorch;
mod mutations;
mod packages;
mod prompts;
mod run;
mod serve;
mod templates;
mod terminal;
mod torchchat;
mod weights;

//! The command and the library, on real artifacts.

mod against_torch;
mod answers;
mod bad_artifacts;
mod bad_requests;
mod bench;
mod changed_file;
mod command;
mod fixtures;
mod generate;
mod gpu;
mod inputs;
mod inspect;
mod library;
mod libtorch;
mod mutations;
mod packages;
mod run;
mod weights;

//! torchchat's flags that aotload cannot honour. Each gets a note or a refusal.

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::terminal::failure::with_help;
use crate::terminal::logging::log;

#[derive(Clone, Copy)]
enum Answer {
    Ignore { because_it: &'static str },
    Refuse { because_aotload: &'static str },
}

struct Group {
    /// With spaces between them.
    names: &'static str,
    take_values: bool,
    answer: Answer,
}

const NO_EFFECT: Answer = Answer::Ignore { because_it: "has no effect here" };

const GROUPS: &[Group] = &[
    Group {
        names: "compile compile-prefill max-autotune",
        take_values: false,
        answer: Answer::Ignore {
            because_it: "is for torch.compile, which an artifact does not need",
        },
    },
    Group {
        names: "attention-backend params-table params-path gguf-path chpt-from",
        take_values: true,
        answer: Answer::Ignore { because_it: "tells torchchat how to build a model in Python" },
    },
    Group { names: "dynamic-shapes is-chat-model verbose", take_values: false, answer: NO_EFFECT },
    Group {
        names: "hf-token profile accumulate-tokens speculate-k draft-quantize dcp-dir pp pipeline-parallel tp tensor-parallel",
        take_values: true,
        answer: NO_EFFECT,
    },
    Group {
        names: "gui distributed",
        take_values: false,
        answer: Answer::Refuse {
            because_aotload: "runs one model on one device, in the terminal or with `aotload serve`",
        },
    },
    Group {
        names: "pte-path snapshot-path image-prompts draft-checkpoint-path",
        take_values: true,
        answer: Answer::Refuse {
            because_aotload: "runs one AOTInductor artifact on text; make one with `aotload export`",
        },
    },
];

fn flags() -> impl Iterator<Item = (&'static str, &'static Group)> {
    GROUPS.iter().flat_map(|group| group.names.split(' ').map(move |name| (name, group)))
}

/// Those that were given.
#[derive(Clone)]
pub struct OtherFlags(Vec<(&'static str, Answer)>);

impl OtherFlags {
    pub fn answer(&self) -> Result<()> {
        for (name, answer) in &self.0 {
            match answer {
                Answer::Ignore { because_it } => {
                    log(format_args!("note: --{name} {because_it}, and is ignored"));
                }
                Answer::Refuse { because_aotload } => {
                    let problem = format!("--{name} is not supported");
                    return Err(with_help(problem, format!("aotload {because_aotload}")));
                }
            }
        }
        Ok(())
    }
}

impl Args for OtherFlags {
    fn augment_args(command: Command) -> Command {
        // `generate` has a `--profile` of its own.
        let is_free = |name| command.get_arguments().all(|it| it.get_long() != Some(name));
        let free = Vec::from_iter(flags().filter(|(name, _)| is_free(*name)));
        command.args(free.into_iter().map(|(name, group)| {
            let short = (name == "verbose").then_some('v');
            let action = if group.take_values { ArgAction::Append } else { ArgAction::Count };
            Arg::new(name).long(name).short(short).action(action).hide(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for OtherFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = flags()
            .filter(|(name, _)| matches.ids().any(|it| it == name))
            .filter(|(name, _)| matches.value_source(name) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(|(name, group)| (name, group.answer)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

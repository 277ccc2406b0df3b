//! The arguments of every command that calls a model on the user's tensors.

use aotload::LoadOptions;
use clap::Args;
use serde::{Deserialize, Serialize};

#[derive(Args, Clone, Copy, Deserialize, Serialize)]
pub struct CheckArguments {
    /// Also take calls that cannot be checked, for which a wrong tensor gives wrong numbers or a crash
    #[arg(long)]
    pub trust_inputs: bool,

    /// Try sizes below a dimension's recorded range, as is done for 0 and 1
    #[arg(long)]
    allow_small_sizes: bool,
}

impl CheckArguments {
    pub fn options(self) -> LoadOptions {
        LoadOptions::new().trust_inputs(self.trust_inputs).allow_small_sizes(self.allow_small_sizes)
    }
}

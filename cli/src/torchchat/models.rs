//! torchchat's names for models, and its folder of them.

use std::env;
use std::path::{Path, PathBuf};

/// Each model's folder, and then its other names.
const MODELS: &str = "\
meta-llama/Llama-2-7b-hf llama2-base llama2-7b
meta-llama/Llama-2-7b-chat-hf llama2 llama2-chat llama2-7b-chat
meta-llama/Llama-2-13b-chat-hf llama2-13b-chat
meta-llama/Llama-2-70b-chat-hf llama2-70b-chat
meta-llama/Meta-Llama-3-8B llama3-base
meta-llama/Meta-Llama-3-8B-Instruct llama3 llama3-chat llama3-instruct
meta-llama/Meta-Llama-3-70B-Instruct llama3-70b
meta-llama/Meta-Llama-3.1-8B llama3.1-base
meta-llama/Meta-Llama-3.1-8B-Instruct llama3.1 llama3.1-chat llama3.1-instruct
deepseek-ai/DeepSeek-R1-Distill-Llama-8B deepseek-r1:8b
meta-llama/Meta-Llama-3.1-70B-Instruct llama3.1-70b
meta-llama/Meta-Llama-3.1-8B-Instruct-Tune llama3.1-tune llama3.1-chat-tune llama3.1-instruct-tune
meta-llama/Meta-Llama-3.1-70B-Instruct-Tune llama3.1-70b-tune
meta-llama/Meta-Llama-3.2-1B llama3.2-1b-base
meta-llama/Meta-Llama-3.2-1B-Instruct llama3.2-1b llama3.2-1b-chat llama3.2-1b-instruct
meta-llama/Llama-Guard-3-1B llama3-1b-guard llama3.2-1b-guard
meta-llama/Meta-Llama-3.2-3B llama3.2-3b-base
meta-llama/Meta-Llama-3.2-3B-Instruct llama3.2-3b llama3.2-3b-chat llama3.2-3b-instruct
meta-llama/CodeLlama-7b-Python-hf codellama codellama-7b
meta-llama/CodeLlama-34b-Python-hf codellama-34b
mistralai/Mistral-7B-v0.1 mistral-7b-v01-base
mistralai/Mistral-7B-Instruct-v0.1 mistral-7b-v01-instruct
mistralai/Mistral-7B-Instruct-v0.2 mistral mistral-7b mistral-7b-instruct
openlm-research/open_llama_7b open-llama open-llama-7b
stories15M
stories42M
stories110M
ibm-granite/granite-3b-code-instruct-128k granite-code granite-code-3b
ibm-granite/granite-8b-code-instruct-128k granite-code-8b
ibm-granite/granite-3.0-2b-instruct granite3-2b granite3
ibm-granite/granite-3.0-8b-instruct granite3-8b
ibm-granite/granite-3.1-2b-instruct granite3.1-2b granite3.1
ibm-granite/granite-3.1-8b-instruct granite3.1-8b";

fn known(model: &Path) -> Option<&'static str> {
    let is_it =
        |line: &&str| line.split(' ').any(|name| model.as_os_str().eq_ignore_ascii_case(name));
    MODELS.lines().find(is_it)?.split(' ').next()
}

/// Where torchchat keeps the model with this name.
pub fn folder_of(model: &Path, directory: Option<&Path>) -> PathBuf {
    let usual = || env::home_dir().unwrap_or_default().join(".torchchat/model-cache");
    directory.map_or_else(usual, Path::to_owned).join(known(model).map_or(model, Path::new))
}

/// What Hugging Face calls one of torchchat's models. One that is not there has no `/`.
pub fn name_of(model: &Path) -> Option<String> {
    // The "-Tune" ones are the same weights, in another of torchchat's implementations.
    Some(known(model)?.trim_end_matches("-Tune").replace("Meta-Llama-3.2", "Llama-3.2"))
}

//! What a model is for, and so which routes serve it.

use aotload::manifest::Task;

use crate::error::ApiError;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Generate,
    Embed,
    Rerank,
    Tensors,
}

impl Kind {
    pub fn of(task: &Task) -> Self {
        match task {
            Task::Generate(_) => Self::Generate,
            Task::Embed(_) => Self::Embed,
            Task::Rerank(_) => Self::Rerank,
            Task::Tensors(_) => Self::Tensors,
        }
    }

    /// For a request to another kind's route.
    pub fn refusal(self, name: &str) -> ApiError {
        let what = match self {
            Self::Generate => {
                "a language model, which /v1/chat/completions, /v1/responses and /v1/completions serve"
            }
            Self::Embed => "an embedding model, which /v1/embeddings serves",
            Self::Rerank => "a reranker, which /v1/rerank serves",
            Self::Tensors => {
                &format!("not a language model, and /v2/models/{name}/infer serves it")
            }
        };
        ApiError::invalid("model", format!("{name} is {what}"))
    }
}

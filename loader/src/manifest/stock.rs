//! Tells a language model of torchchat's, of transformers' or of format 1 from any other artifact.

use super::{Convention, Generation, Task, bytes_per_token};
use crate::{Constant, DType, Input};

pub(super) fn task_of(
    constants: &[Constant],
    input_count: usize,
    inputs: &[Input],
    is_format_1: bool,
) -> Task {
    let context = match (input_count, inputs) {
        (2, [tokens, positions]) if !is_index(tokens, 2) || !is_index(positions, 1) => {
            Err(format!("takes {tokens} and {positions}"))
        }
        (2, _) => context_of(constants).ok_or("has no KV cache".into()),
        _ => Err(format!("takes {input_count} inputs")),
    };
    let embedding = constants.iter().find(|constant| constant.is_token_embedding());
    context.map_or_else(Task::Tensors, |context| {
        let index_types = index_types(constants, inputs);
        Task::Generate(Generation {
            context: context.min(i32::MAX as usize),
            vocabulary: embedding.map(|embedding| embedding.shape()[0]),
            bytes_per_token: bytes_per_token(constants),
            convention: Convention::Single { index_types, gives_last_logits_only: is_format_1 },
        })
    })
}

fn is_index(input: &Input, rank: usize) -> bool {
    matches!(input.dtype(), DType::I32 | DType::I64)
        && input.shape().len() == rank
        && input.shape().iter().all(|it| *it.start() <= 2)
}

/// The number of positions in its KV cache, if it has one.
fn context_of(constants: &[Constant]) -> Option<usize> {
    let caches = constants.iter().filter(|constant| constant.is_kv_cache());
    let lengths = caches.filter_map(|cache| match cache.shape() {
        &[_batch, _heads, context, _width] => Some(context),
        _ => None,
    });
    lengths.min().filter(|&context| context > 0)
}

/// Of the tokens and of the positions. If it is too old to tell, the names of its caches show
/// whether it is torchchat's or transformers'.
fn index_types(constants: &[Constant], inputs: &[Input]) -> [DType; 2] {
    let is_torchchats = constants.iter().any(|it| it.name().ends_with("k_cache"));
    let usual = if is_torchchats { DType::I32 } else { DType::I64 };
    [0, 1].map(|at| inputs.get(at).map_or(usual, Input::dtype))
}

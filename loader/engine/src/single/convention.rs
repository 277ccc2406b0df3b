//! The calling convention of torchchat and of transformers: tokens `[1, S]` and their positions
//! `[S]` give logits `[1, S, vocabulary]`, and the KV cache is state inside the model.

use aotload::{Constant, DType, Input, Model, Tensor};

/// The number of positions in its KV cache, if it has one.
pub fn context_of(constants: &[Constant]) -> Option<usize> {
    let caches = constants.iter().filter(|constant| constant.is_kv_cache());
    let lengths = caches.filter_map(|cache| match cache.shape() {
        &[_batch, _heads, context, _width] => Some(context),
        _ => None,
    });
    lengths.min().filter(|&context| context > 0)
}

/// What keeps a model from being driven, as far as it tells.
pub fn incompatibility(model: &Model) -> Option<String> {
    let is_index = |input: &Input, rank| {
        let (dtype, shape) = (input.dtype(), input.shape());
        matches!(dtype, DType::I32 | DType::I64)
            && shape.len() == rank
            && shape.iter().all(|it| *it.start() <= 2)
    };
    match (model.input_names().len(), model.inputs()) {
        (2, [tokens, positions]) if !is_index(tokens, 2) || !is_index(positions, 1) => {
            Some(format!("takes {tokens} and {positions}"))
        }
        (2, _) => context_of(model.constants()).is_none().then(|| "has no KV cache".into()),
        (inputs, _) => Some(format!("takes {inputs} inputs")),
    }
}

/// Of the tokens and of the positions. If it is too old to tell, the names of its caches show
/// whether it is torchchat's or transformers'.
pub(super) fn index_types(model: &Model) -> [DType; 2] {
    let is_torchchats = model.constants().iter().any(|it| it.name().ends_with("k_cache"));
    let usual = if is_torchchats { DType::I32 } else { DType::I64 };
    [0, 1].map(|at| model.inputs().get(at).map_or(usual, Input::dtype))
}

pub(super) fn indices(
    dtype: DType,
    shape: &[usize],
    values: &[i32],
) -> Result<Tensor, aotload::Error> {
    match dtype {
        DType::I64 => {
            Tensor::from_slice(shape, &Vec::from_iter(values.iter().map(|&it| i64::from(it))))
        }
        _ => Tensor::from_slice(shape, values),
    }
}

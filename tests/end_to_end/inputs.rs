//! What a model says that it takes, and inputs that are wrong or lie otherwise.

use aotload::{DType, ErrorKind, LoadOptions, Tensor};

use crate::against_torch::{assert_close, assert_model_replays};
use crate::answers::Answers;
use crate::fixtures::{self, *};

fn described(artifact: &str) -> Vec<String> {
    load(&fixtures::path(artifact)).inputs().iter().map(ToString::to_string).collect()
}

#[test]
fn the_types_and_shapes_are_read_from_the_artifacts_own_checks() {
    for artifact in [APPENDED, DYNAMIC, BIASED] {
        assert_eq!(described(artifact), ["int32 [1, 2 to 160]", "int32 [2 to 160]"]);
    }
    assert_eq!(
        described(STRIDED),
        ["float32 [2 or more, 3, 2 or more, 5]", "float32 [5, 5]", "float32 [4, 5]"]
    );
    assert_eq!(described(OPERATORS)[3], "int64 [8192]");
    assert!(described(STATIC).is_empty());
}

#[test]
fn a_wrong_count_type_rank_or_size_is_an_error_by_default() {
    let zeros = |dtype: DType, shape: &[usize]| {
        let bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
        Tensor::from_bytes(dtype, shape, &bytes).unwrap()
    };
    for artifact in [DYNAMIC, DEMO].map(fixtures::path) {
        let mut model = try_load(LoadOptions::new(), &artifact).unwrap();
        let error = model.run(&[]).unwrap_err();
        assert!(error.to_string().ends_with("takes 2 inputs, not 0"), "{error}");
        let wrong: [(_, &[usize]); 5] = [
            (DType::I64, &[2]),
            (DType::I32, &[2, 1]),
            (DType::I32, &[]),
            (DType::I32, &[0]),
            (DType::I32, &[999]),
        ];
        for (dtype, shape) in wrong {
            let error = model.run(&[zeros(DType::I32, &[1, 2]), zeros(dtype, shape)]).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::InvalidInput(_)), "{error}");
            assert!(
                error.to_string().ends_with(&format!("input 1, not {dtype} {shape:?}")),
                "{error}"
            );
        }
        logits(&mut model, &[1, 2], 0).unwrap();
    }
}

#[test]
fn a_strided_view_gives_the_result_of_its_values() {
    for artifact in [MISALIGNED, DYNAMIC].map(fixtures::path) {
        let mut model = load(&artifact);
        let pairs = Tensor::from_slice(&[1, 3, 2], &[5, 90, 7, 91, 9, 92]).unwrap();
        let positions = Tensor::from_slice(&[3, 2], &[99, 0, 99, 1, 99, 2]).unwrap();
        let views = [pairs.select(2, 0).unwrap(), positions.select(1, 1).unwrap()];
        let found = model.run(&views).unwrap()[0].to_f32_vec().unwrap();
        assert_eq!(found, logits(&mut model, &[5, 7, 9], 0).unwrap());
    }
}

#[test]
fn a_model_exported_for_other_strides_takes_row_major_inputs_with_or_without_checks() {
    let (artifact, answers) = (fixtures::path(STRIDED), Answers::of(&fixtures::path(STRIDED)));
    for checks in [true, false] {
        let mut model =
            try_load(LoadOptions::new().trust_inputs(true).check_inputs(checks), &artifact)
                .unwrap();
        assert_model_replays(&mut model, &artifact, &answers);
    }
}

#[test]
fn a_write_to_an_input_that_was_copied_reaches_the_caller() {
    let artifact = fixtures::path(STRIDED);
    let inputs = Answers::of(&artifact).calls().remove(0).inputs;
    let counted = Vec::from_iter(inputs[2].to_f32_vec().unwrap().iter().map(|it| it + 1.0));
    load(&artifact).run(&inputs).unwrap();
    assert_close(&inputs[2], &Tensor::from_slice(&[4, 5], &counted).unwrap(), "the counter");
}

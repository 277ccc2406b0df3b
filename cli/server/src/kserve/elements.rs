//! A tensor's values in JSON.

use std::str::FromStr;

use aotload::DType;
use half::{bf16, f16};
use serde::Serialize;

use crate::signature::datatypes::name_of;

/// The little-endian bytes of a list that is flat, or nested as `shape` is. `json` must be valid.
/// Numbers are read from its text, because a tree of values would be many times as large.
pub fn parse(json: &str, dtype: DType, shape: &[usize]) -> Result<Vec<u8>, String> {
    let count: usize = shape.iter().product();
    let depth = json.chars().filter(|it| !it.is_whitespace()).take_while(|&it| it == '[').count();
    let sizes = if depth > 1 { shape } else { &[count] };
    let misshapen = || format!("data must list {count} values, flat or nested as {shape:?}");
    // How many items each open list still lacks.
    let (mut lacking, mut bytes) = (Vec::<usize>::new(), Vec::with_capacity(count * dtype.size()));
    for part in json.split_inclusive(['[', ']', ',']) {
        let word = part.trim_end_matches(['[', ']', ',']).trim();
        if !word.is_empty() || part.ends_with('[') {
            if let Some(items) = lacking.last_mut() {
                *items = items.checked_sub(1).ok_or_else(misshapen)?;
            }
            if word.is_empty() {
                lacking.push(*sizes.get(lacking.len()).ok_or_else(misshapen)?);
            } else if lacking.len() < sizes.len() {
                return Err(misshapen());
            } else if push(word, dtype, &mut bytes).is_none() {
                let shown = String::from_iter(word.chars().take(40));
                return Err(format!("{shown} is no value of {}", name_of(dtype)?));
            }
        }
        if part.ends_with(']') && lacking.pop() != Some(0) {
            return Err(misshapen());
        }
    }
    Ok(bytes)
}

fn push(word: &str, dtype: DType, bytes: &mut Vec<u8>) -> Option<()> {
    fn read<T: FromStr>(word: &str) -> Option<T> {
        word.parse().ok()
    }
    match dtype {
        DType::Bool => bytes.push(read::<bool>(word)?.into()),
        DType::U8 => bytes.push(read(word)?),
        DType::U16 => bytes.extend(read::<u16>(word)?.to_le_bytes()),
        DType::U32 => bytes.extend(read::<u32>(word)?.to_le_bytes()),
        DType::U64 => bytes.extend(read::<u64>(word)?.to_le_bytes()),
        DType::I8 => bytes.extend(read::<i8>(word)?.to_le_bytes()),
        DType::I16 => bytes.extend(read::<i16>(word)?.to_le_bytes()),
        DType::I32 => bytes.extend(read::<i32>(word)?.to_le_bytes()),
        DType::I64 => bytes.extend(read::<i64>(word)?.to_le_bytes()),
        // JSON has no infinity, so one is a number beyond the type's range.
        DType::F16 => bytes.extend(read::<f16>(word).filter(|it| it.is_finite())?.to_le_bytes()),
        DType::Bf16 => bytes.extend(read::<bf16>(word).filter(|it| it.is_finite())?.to_le_bytes()),
        DType::F32 => bytes.extend(read::<f32>(word).filter(|it| it.is_finite())?.to_le_bytes()),
        DType::F64 => bytes.extend(read::<f64>(word).filter(|it| it.is_finite())?.to_le_bytes()),
        _ => return None,
    }
    Some(())
}

/// The most text that an element takes in a list.
pub fn most_text_bytes(dtype: DType) -> usize {
    match dtype.size() {
        1 => 6,
        2 | 4 => 20,
        _ => 26,
    }
}

/// Appends a flat list. It fails for what JSON cannot hold: NaN and the infinities.
pub fn write(bytes: &[u8], dtype: DType, text: &mut Vec<u8>) -> Option<()> {
    let finite = |it: f32| it.is_finite().then_some(it);
    match dtype {
        DType::Bool => list(bytes, text, |[it]| Some(it != 0)),
        DType::U8 => list(bytes, text, |[it]| Some(it)),
        DType::U16 => list(bytes, text, |it| Some(u16::from_le_bytes(it))),
        DType::U32 => list(bytes, text, |it| Some(u32::from_le_bytes(it))),
        DType::U64 => list(bytes, text, |it| Some(u64::from_le_bytes(it))),
        DType::I8 => list(bytes, text, |it| Some(i8::from_le_bytes(it))),
        DType::I16 => list(bytes, text, |it| Some(i16::from_le_bytes(it))),
        DType::I32 => list(bytes, text, |it| Some(i32::from_le_bytes(it))),
        DType::I64 => list(bytes, text, |it| Some(i64::from_le_bytes(it))),
        DType::F16 => list(bytes, text, |it| finite(f16::from_le_bytes(it).into())),
        DType::Bf16 => list(bytes, text, |it| finite(bf16::from_le_bytes(it).into())),
        DType::F32 => list(bytes, text, |it| finite(f32::from_le_bytes(it))),
        DType::F64 => {
            list(bytes, text, |it| Some(f64::from_le_bytes(it)).filter(|it| it.is_finite()))
        }
        _ => None,
    }
}

fn list<const N: usize, T: Serialize>(
    bytes: &[u8],
    text: &mut Vec<u8>,
    value: impl Fn([u8; N]) -> Option<T>,
) -> Option<()> {
    text.push(b'[');
    for (at, &element) in bytes.as_chunks().0.iter().enumerate() {
        text.extend((at > 0).then_some(b','));
        serde_json::to_writer(&mut *text, &value(element)?).ok()?;
    }
    text.push(b']');
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signature::datatypes::TYPES;

    #[test]
    fn a_list_is_flat_or_nested_as_its_shape() {
        let of = |json, shape: &[usize]| parse(json, DType::U8, shape).ok();
        for json in ["[1,2,3,4,5,6]", "[ [1, 2, 3],\r\n\t[4, 5, 6] ]"] {
            assert_eq!(of(json, &[2, 3]), Some(vec![1, 2, 3, 4, 5, 6]));
        }
        assert_eq!(
            [of("[7]", &[]), of("[]", &[0, 3]), of("[[],[]]", &[2, 0])],
            [vec![7], vec![], vec![]].map(Some)
        );
        for json in [
            "[[1,2],[3,4],[5,6]]",
            "[[1,2,3,4],[5,6]]",
            "[1,2,3,[4,5,6]]",
            "[[1,2,3],4]",
            "[[[1,2,3],[4,5,6]]]",
            "[1,2,3,4,5]",
            "[1,2,3,4,5,6,7]",
            "[1,2,3,4,5,256]",
            "[1,2,3,4,5,6.5]",
            "[1,2,3,4,5,null]",
            r#"["1,2",3,4,5,6]"#,
            r#"["[",2,3,4,5,6]"#,
            r#"{"a":[1,2,3,4,5,6]}"#,
            "6",
        ] {
            assert_eq!(of(json, &[2, 3]), None, "{json}");
        }
    }

    #[test]
    fn every_finite_value_comes_back_as_it_was_and_within_its_room() {
        for (_, dtype) in TYPES.into_iter().filter(|it| it.1 != DType::Bool) {
            for seed in 0..20_000u64 {
                let bytes = &seed.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes()[..dtype.size()];
                let mut text = Vec::new();
                if write(bytes, dtype, &mut text).is_some() {
                    assert_eq!(parse(str::from_utf8(&text).unwrap(), dtype, &[1]).unwrap(), bytes);
                    assert!(text.len() - 1 <= most_text_bytes(dtype));
                } else {
                    assert!(dtype.is_inexact());
                }
            }
        }
        assert!(parse("[70000]", DType::F16, &[1]).is_err());
    }
}

//! Evaluates the C++ in which a wrapper gives a size or a stride, such as `4L*s6 + 1L`.

/// `None` for anything but sums, products, maxima and casts of numbers and symbols.
pub(super) fn evaluate(text: &str, symbol: &dyn Fn(&str) -> i64) -> Option<i64> {
    // No real one is this long, and it bounds the recursion.
    let text = Some(text.trim()).filter(|text| text.len() < 400)?;
    let each = |parts: Vec<&str>| {
        parts.into_iter().map(|it| evaluate(it, symbol)).collect::<Option<Vec<_>>>()
    };
    if let terms @ [_, _, ..] = &split(text, '+')[..] {
        return each(terms.into())?.into_iter().try_fold(0, i64::checked_add);
    }
    if let factors @ [_, _, ..] = &split(text, '*')[..] {
        return each(factors.into())?.into_iter().try_fold(1, i64::checked_mul);
    }
    match text.strip_suffix(')').and_then(|call| call.split_once('(')) {
        Some(("" | "static_cast<int64_t>", inner)) => evaluate(inner, symbol),
        Some(("std::max", arguments)) => each(split(arguments, ','))?.into_iter().max(),
        Some(_) => None,
        None => text
            .trim_end_matches('L')
            .parse()
            .ok()
            .or_else(|| is_symbol(text).then(|| symbol(text))),
    }
}

pub(super) fn is_symbol(text: &str) -> bool {
    text.strip_prefix(['s', 'u']).is_some_and(|number| number.parse::<u32>().is_ok())
}

/// Splits where `separator` is in no parentheses.
pub(super) fn split(text: &str, separator: char) -> Vec<&str> {
    let mut depth = 0;
    let is_cut = |letter| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == separator && depth == 0
    };
    text.split(is_cut).map(str::trim).filter(|part| !part.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn torchs_spellings_are_read_and_others_are_not_guessed_at() {
        let of = |text| super::evaluate(text, &|_| 7);
        assert_eq!(["5L", "(-1L) + s2", "4L*s6*(1L + s1)"].map(of), [5, 6, 224].map(Some));
        assert_eq!(of("3L*std::max(static_cast<int64_t>(1L), static_cast<int64_t>(s0))"), Some(21));
        assert_eq!(["s1 - 1L", "c10::div_floor_integer(s1, 2L)", "", "((s1)"].map(of), [None; 4]);
    }
}

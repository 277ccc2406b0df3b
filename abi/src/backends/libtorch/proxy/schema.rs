//! Reads an operator's schema, such as `aten::roll(Tensor self, SymInt[1] shifts) -> Tensor`.

#[derive(Debug, PartialEq)]
pub(super) struct Parameter<'a> {
    /// With no alias annotation and no list length: `Tensor?[]`.
    pub kind: String,
    pub name: &'a str,
    pub default: Option<&'a str>,
}

/// The parameters, and the type of each result.
pub(super) fn parse(schema: &str) -> Option<(Vec<Parameter<'_>>, Vec<String>)> {
    let (parameters, results) = schema.split_once('(')?.1.rsplit_once(") -> ")?;
    let results = results.strip_prefix('(').and_then(|it| it.strip_suffix(')')).unwrap_or(results);
    let parameters = split(parameters, ',').into_iter().filter(|&it| it != "*").map(|text| {
        let (declaration, default) =
            text.split_once('=').map_or((text, None), |it| (it.0, Some(it.1)));
        let (kind, name) = declaration.rsplit_once(' ')?;
        Some(Parameter { kind: plain(kind), name, default })
    });
    let results = split(results, ',').into_iter().map(|it| Some(plain(split(it, ' ').first()?)));
    Some((parameters.collect::<Option<_>>()?, results.collect::<Option<_>>()?))
}

/// Splits where `separator` is in no brackets and no quotes.
pub(super) fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut depth, mut quoted) = (0usize, false);
    let is_cut = |letter: char| {
        match letter {
            '"' => quoted = !quoted,
            '(' | '[' if !quoted => depth += 1,
            ')' | ']' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        letter == separator && depth == 0 && !quoted
    };
    text.split(is_cut).map(str::trim).filter(|part| !part.is_empty()).collect()
}

fn plain(kind: &str) -> String {
    let bare = match (kind.split_once('('), kind.rsplit_once(')')) {
        (Some((before, _)), Some((_, after))) => [before, after].concat(),
        _ => kind.into(),
    };
    bare.replace(|letter: char| letter.is_ascii_digit(), "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn annotations_lengths_and_commas_in_defaults_are_read() {
        let (parameters, results) = parse(
            r#"a::b.c(Tensor(a! -> *) x, int[2]? n=[1, 2], *, str how="(a, b") -> (Tensor(a!) x, Tensor[])"#,
        )
        .unwrap();
        let found = parameters.iter().map(|it| (&*it.kind, it.name, it.default));
        assert_eq!(
            Vec::from_iter(found),
            [
                ("Tensor", "x", None),
                ("int[]?", "n", Some("[1, 2]")),
                ("str", "how", Some(r#""(a, b""#))
            ]
        );
        assert_eq!(results, ["Tensor", "Tensor[]"]);
        assert_eq!(parse("a::b() -> ()"), Some((vec![], vec![])));
    }
}

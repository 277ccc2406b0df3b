//! The sizes of the outputs, as the C++ of an artifact's wrapper gives them.

use memchr::memmem;

/// A buffer takes over from another at most a few times in each layer.
const MOST_RENAMES: usize = 1024;

/// For each output, its sizes that are plain numbers. The list is empty if the source does not tell.
pub(super) fn fixed_sizes(wrapper: &[u8], count: usize) -> Vec<Vec<Option<usize>>> {
    let body =
        memmem::find(wrapper, b"::run_impl(").and_then(|at| str::from_utf8(&wrapper[at..]).ok());
    let sizes = |at| {
        let list = size_list(body?, format!("output_handles[{at}]"))?.split(',').map(str::trim);
        let number = |it: &str| it.trim_end_matches('L').parse().ok();
        Some(list.filter(|it| !it.is_empty()).map(number).collect())
    };
    (0..count).map(|at| sizes(at).unwrap_or_default()).collect()
}

/// Follows a tensor back to where it was allocated, viewed or asserted.
fn size_list(body: &str, mut name: String) -> Option<&str> {
    let find = |text: String| {
        let at = memmem::find(body.as_bytes(), text.as_bytes())?;
        Some((&body[..at], &body[at + text.len()..]))
    };
    let array_in = |call: &str| {
        let number = call.split_once(" int_array_")?.1.split_once(',')?.0;
        Some(find(format!(" int_array_{number}[] = {{"))?.1.split_once("};")?.0)
    };
    for _ in 0..MOST_RENAMES {
        if let Some((_, rest)) = find(format!("assert_size_stride({name}, {{")) {
            return Some(rest.split_once('}')?.0);
        }
        let maker = find(format!("&{name}_handle)")).or_else(|| find(format!("&{name})")));
        if let Some(call) = maker.and_then(|it| it.0.rsplit('\n').next()) {
            let sizes_it = ["aoti_torch_empty_strided(", "aoti_torch__reinterpret_tensor("];
            return array_in(call).filter(|_| sizes_it.iter().any(|it| call.contains(it)));
        }
        let value = find(format!(" {name} = "))?.1.split_once(';')?.0;
        if value.contains("reinterpret_tensor_wrapper(") {
            return array_in(value);
        }
        let wrappers = ["std::move(", "RAIIAtenTensorHandle("];
        let inner = wrappers.iter().find_map(|it| value.strip_prefix(it)?.strip_suffix(')'));
        name = inner.unwrap_or(value.trim_end_matches(".release()")).into();
    }
    None
}

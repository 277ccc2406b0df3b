//! gpt-oss's answers. Each is several messages, whose headers say what they are.

pub(super) const START: &str = "<|start|>";
pub(super) const CHANNEL: &str = crate::chat::CHANNELS[0];
pub(super) const CONSTRAIN: &str = "<|constrain|>";
pub(super) const MESSAGE: &str = crate::chat::CHANNELS[1];
pub(super) const END: &str = "<|end|>";
pub(super) const MARKERS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];
/// More is an answer that has no header.
pub(super) const MOST_HEADER_BYTES: usize = 256;

pub(super) enum Route<'a> {
    Reasoning,
    Content,
    /// Of the function with this name.
    Call(&'a str),
}

/// `header` has a space for each marker. A message to a tool that nobody can answer, such as the
/// browser that the model was trained with, is reasoning.
pub(super) fn route(header: &str, may_call: bool) -> Route<'_> {
    let mut words = header.split([' ', '\n', '<', '>']);
    let recipient = words.clone().find_map(|it| it.strip_prefix("to="));
    match recipient.map(|it| it.strip_prefix("functions.")) {
        Some(Some(name)) if may_call && !name.is_empty() => Route::Call(name),
        None if !words.any(|it| it == "analysis") => Route::Content,
        _ => Route::Reasoning,
    }
}

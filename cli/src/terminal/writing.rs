//! Has the engine write one text, and passes it on as it comes.

use anyhow::{Result, bail};
use aotload_engine::{Completion, Engine, Event, Request};

/// `is_cancelled` is asked before each call of the model. An error of `on_text` ends the text.
pub fn write_one(
    engine: &mut Engine,
    request: Request,
    is_cancelled: impl Fn() -> bool,
    mut on_text: impl FnMut(&str) -> Result<()>,
) -> Result<Completion> {
    let mut stream = engine.stream([request])?;
    while let Some(events) = stream.next_step() {
        for event in events {
            match event {
                Event::Piece { piece, .. } if !piece.text.is_empty() => on_text(&piece.text)?,
                Event::Ended { outcome, .. } => return Ok(outcome?),
                _ => {}
            }
        }
        if is_cancelled() {
            stream.cancel();
        }
    }
    bail!("the engine has lost the request")
}

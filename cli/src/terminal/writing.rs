//! Has the engine write one text, and passes it on as it comes.

use anyhow::{Result, bail};
use aotload::StorageReads;
use aotload_engine::{Completion, Engine, Event, Piece, Request};

pub struct Written {
    pub completion: Completion,
    /// Up to the first token and after it, if some weights are not resident.
    pub reads: Option<[StorageReads; 2]>,
}

/// `is_cancelled` is asked before each call of the model. An error of `on_piece` ends the text.
pub fn write_one(
    engine: &mut Engine,
    request: Request,
    is_cancelled: impl Fn() -> bool,
    mut on_piece: impl FnMut(&Piece) -> Result<()>,
) -> Result<Written> {
    let (at_start, mut at_first_token) = (engine.model().storage_reads().unwrap_or_default(), None);
    let mut stream = engine.stream([request])?;
    while let Some(events) = stream.next_step() {
        for event in events {
            let now = stream.engine().model().storage_reads();
            let first = *at_first_token.get_or_insert(now.unwrap_or_default());
            match event {
                Event::Piece { piece, .. } => on_piece(&piece)?,
                Event::Ended { outcome, .. } => {
                    let reads = now.map(|now| [first.since(at_start), now.since(first)]);
                    return Ok(Written { completion: outcome?, reads });
                }
                _ => {}
            }
        }
        if is_cancelled() {
            stream.cancel();
        }
    }
    bail!("the engine has lost the request")
}

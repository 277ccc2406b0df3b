//! Triton's dynamic batching: which calls run as one, and their tensors joined.

use std::time::{Duration, Instant};

use aotload::Tensor;

use crate::triton_config::DynamicBatching;

/// A call in the queue. Each input has the same first size.
pub struct Waiting<'a> {
    pub inputs: &'a [Tensor],
    pub since: Instant,
}

pub fn items(inputs: &[Tensor]) -> usize {
    inputs.first().and_then(|it| it.shape().first().copied()).unwrap_or(1)
}

fn are_alike(one: &[Tensor], other: &[Tensor]) -> bool {
    one.iter()
        .zip(other)
        .all(|(a, b)| a.dtype() == b.dtype() && a.shape().get(1..) == b.shape().get(1..))
}

/// The places of the calls that join the oldest, or how long that waits for more.
pub fn choose(
    settings: &DynamicBatching,
    most: usize,
    waiting: &[Waiting],
) -> Result<Vec<usize>, Duration> {
    let (mut places, mut size, mut preferred, mut is_full) = (Vec::new(), 0, None, false);
    for (at, call) in
        waiting.iter().enumerate().filter(|it| are_alike(it.1.inputs, waiting[0].inputs))
    {
        is_full = at > 0 && size + items(call.inputs) > most;
        if is_full {
            break;
        }
        size += items(call.inputs);
        places.push(at);
        if size == most || settings.preferred_batch_size.contains(&size) {
            preferred = Some(places.len());
        }
    }
    let delay = Duration::from_micros(settings.max_queue_delay_microseconds);
    match (preferred, delay.saturating_sub(waiting[0].since.elapsed())) {
        (Some(count), _) => places.truncate(count),
        (None, patience) if !patience.is_zero() && !is_full => return Err(patience),
        _ => {}
    }
    Ok(places)
}

/// The inputs of calls that are alike, one after the other.
pub fn join(calls: &[&[Tensor]]) -> Result<Vec<Tensor>, aotload::Error> {
    let size = calls.iter().map(|it| items(it)).sum();
    let joined = |(at, first): (usize, &Tensor)| {
        let mut bytes = Vec::new();
        calls.iter().try_for_each(|it| it[at].to_bytes().map(|part| bytes.extend(part)))?;
        Tensor::from_bytes(first.dtype(), &[&[size], &first.shape()[1..]].concat(), &bytes)
    };
    calls[0].iter().enumerate().map(joined).collect()
}

#[test]
fn a_batch_is_of_calls_alike_and_waits_only_while_it_could_grow_to_a_better_size() {
    let chosen = |preferred: &[usize], delay, shapes: &[[usize; 2]]| {
        let settings = DynamicBatching {
            preferred_batch_size: preferred.into(),
            max_queue_delay_microseconds: delay,
        };
        let inputs = Vec::from_iter(
            shapes.iter().map(|it| [Tensor::zeros(aotload::DType::F32, it).unwrap()]),
        );
        let waiting =
            Vec::from_iter(inputs.iter().map(|inputs| Waiting { inputs, since: Instant::now() }));
        choose(&settings, 8, &waiting).ok()
    };
    let (mixed, hour) = ([[1, 3], [2, 5], [3, 3], [1, 3]], 3_600_000_000);
    assert_eq!(chosen(&[], 0, &mixed), Some(vec![0, 2, 3]));
    assert_eq!(chosen(&[], hour, &mixed), None);
    assert_eq!(chosen(&[4], hour, &mixed), Some(vec![0, 2]));
    assert_eq!(chosen(&[], hour, &[[5, 3], [4, 3], [1, 3]]), Some(vec![0]));
    assert_eq!(chosen(&[4], hour, &[[4, 3], [4, 3], [1, 3]]), Some(vec![0, 1]));
}

//! Paged attention against `f64`, and with the same bits however the tokens are batched.

#[expect(dead_code, reason = "these kernels take no strided operands")]
mod common;

use aotload_kernels::paged_attention;
use aotload_kernels::{Cpu, Error, Float, Heads, Isa, PAGE_TOKENS, PagedAttention, PagedCache};
use common::{FLOATS, Threads};
use rand::prelude::*;

#[derive(Debug)]
struct Layer {
    float: Float,
    heads: usize,
    kv_heads: usize,
    widths: [usize; 2],
    sinks: Option<Vec<f32>>,
    window: Option<usize>,
    soft_cap: Option<f32>,
}

/// A token's queries, keys and values, end to end.
type Token = Vec<f32>;
const SCALE: f32 = 0.7;
/// The elements of other layers, on either side.
const OTHERS: usize = 3;

impl Layer {
    fn random(rng: &mut StdRng, float: Float) -> Self {
        let kv_heads = rng.random_range(1..3);
        let heads = kv_heads * rng.random_range(1..8);
        Self {
            float,
            heads,
            kv_heads,
            widths: [rng.random_range(1..20), rng.random_range(1..75)],
            sinks: rng.random_bool(0.4).then(|| (0..heads).map(|it| it as f32 - 2.0).collect()),
            window: rng.random_bool(0.4).then(|| rng.random_range(1..60)),
            soft_cap: rng.random_bool(0.3).then_some(1.5),
        }
    }

    fn lens(&self) -> [usize; 3] {
        let [key, value] = self.widths;
        [self.heads * key, self.kv_heads * key, self.kv_heads * value]
    }

    fn random_token(&self, rng: &mut StdRng) -> Token {
        let storable = |_| {
            let mut bytes = [0; 4];
            self.float.write(rng.random_range(-1.5..1.5), &mut bytes);
            self.float.read(&bytes)
        };
        (0..self.lens().iter().sum()).map(storable).collect()
    }

    fn token_elements(&self) -> usize {
        self.lens()[1] + self.lens()[2] + 2 * OTHERS
    }

    fn call(
        &self,
        cpu: Cpu,
        tokens: &[f32],
        places: [&[u32]; 3],
        bytes: &mut [u8],
    ) -> Result<Vec<f32>, Error> {
        let ([positions, sequences, page_table], [q, k, v]) = (places, self.lens());
        let heads = |start: usize, heads, width| {
            Heads::new(&tokens[start..], [positions.len(), heads, width], [q + k + v, width])
        };
        let attention = PagedAttention {
            queries: heads(0, self.heads, self.widths[0])?,
            keys: heads(q, self.kv_heads, self.widths[0])?,
            values: heads(q + k, self.kv_heads, self.widths[1])?,
            sinks: self.sinks.as_deref(),
            positions,
            sequences,
            page_table,
            table_width: page_table.len() / 2,
            scale: SCALE,
            window: self.window,
            soft_cap: self.soft_cap,
        };
        let cache = PagedCache {
            bytes,
            float: self.float,
            token_elements: self.token_elements(),
            offset: OTHERS,
        };
        let mut output = vec![f32::NAN; positions.len() * self.heads * self.widths[1]];
        paged_attention(cpu, attention, cache, &mut output).map(|()| output)
    }

    /// Feeds two sequences in chunks of up to `most` tokens, into shuffled pages that hold NaNs.
    fn feed(
        &self,
        cpu: Cpu,
        rng: &mut StdRng,
        both: &[Vec<Token>; 2],
        most: usize,
    ) -> [Vec<u32>; 2] {
        let pages = 2 * both[0].len().div_ceil(PAGE_TOKENS);
        let mut table = Vec::from_iter(0..pages as u32);
        table.shuffle(rng);
        let mut cache = vec![0xff; pages * PAGE_TOKENS * self.token_elements() * self.float.size()];
        let (mut fed, mut results) = ([0, 0], [vec![], vec![]]);
        while fed[0] < both[0].len() || fed[1] < both[1].len() {
            let (mut tokens, mut positions, mut sequences) = (vec![], vec![], vec![]);
            for (sequence, all) in both.iter().enumerate() {
                for token in all[fed[sequence]..].iter().take(rng.random_range(1..=most)) {
                    tokens.extend(token);
                    positions.push(fed[sequence] as u32);
                    sequences.push(sequence as u32);
                    fed[sequence] += 1;
                }
            }
            let output =
                self.call(cpu, &tokens, [&positions, &sequences, &table], &mut cache).unwrap();
            for (row, &sequence) in output.chunks(self.heads * self.widths[1]).zip(&sequences) {
                results[sequence as usize].extend(row.iter().map(|it| it.to_bits()));
            }
        }
        results
    }

    /// For the last of `tokens`.
    fn expected(&self, tokens: &[Token], head: usize) -> Vec<f64> {
        let ([q, k, _], [key, value]) = (self.lens(), self.widths);
        let (query, kv_head) =
            (&tokens[tokens.len() - 1][head * key..][..key], head / (self.heads / self.kv_heads));
        let mut total = self.sinks.as_ref().map_or(0.0, |sinks| f64::from(sinks[head]).exp());
        let mut sums = vec![0.0; value];
        for token in tokens.iter().rev().take(self.window.unwrap_or(usize::MAX)) {
            let pairs = query.iter().zip(&token[q + kv_head * key..]);
            let score =
                pairs.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() * f64::from(SCALE);
            let weight =
                self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp();
            total += weight;
            sums.iter_mut()
                .zip(&token[q + k + kv_head * value..])
                .for_each(|(sum, &it)| *sum += weight * f64::from(it));
        }
        sums.into_iter().map(|sum| sum / total).collect()
    }
}

fn batches_match(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(9);
    for case in 0..12 {
        let layer = Layer::random(rng, FLOATS[case % 3]);
        let longest = if case < 5 { rng.random_range(260..560) } else { rng.random_range(1..50) };
        let both = [longest, longest.min(21)]
            .map(|len| (0..len).map(|_| layer.random_token(rng)).collect());
        let results = layer.feed(Cpu { isa, pool: &Threads(1) }, rng, &both, 600);
        for (threads, most) in [(1, 2), (3, 40)] {
            let again = layer.feed(Cpu { isa, pool: &Threads(threads) }, rng, &both, most);
            assert!(again == results, "{layer:?}");
        }
        for (tokens, results) in both.iter().zip(&results) {
            let each = results.chunks(layer.widths[1]).enumerate();
            for (at, found) in each.rev().step_by(1 + tokens.len() / 25) {
                let expected = layer.expected(&tokens[..=at / layer.heads], at % layer.heads);
                let is_close =
                    |(&a, b): (&u32, f64)| (f64::from(f32::from_bits(a)) - b).abs() < 2e-5;
                assert!(found.iter().zip(expected).all(is_close), "{at} of {layer:?}");
            }
        }
    }
}
on_each_isa!(batches_match);

#[test]
fn a_wrong_index_is_refused_before_anything_is_written() {
    let (rng, cpu) =
        (&mut StdRng::seed_from_u64(1), Cpu { isa: Isa::best().unwrap(), pool: &Threads(1) });
    let layer = Layer::random(rng, Float::F32);
    let (token, mut cache) =
        (layer.random_token(rng), vec![0; 2 * PAGE_TOKENS * layer.token_elements() * 4]);
    let mut refusal = |places| layer.call(cpu, &token, places, &mut cache).unwrap_err();
    assert_eq!(refusal([&[16], &[0], &[0, 1]]), Error::Index("position", 16, 16));
    assert_eq!(refusal([&[0], &[2], &[0, 1]]), Error::Index("sequence", 2, 2));
    assert_eq!(refusal([&[0], &[0], &[2, 1]]), Error::Index("page", 2, 2));
    assert!(cache.iter().all(|&byte| byte == 0));
}

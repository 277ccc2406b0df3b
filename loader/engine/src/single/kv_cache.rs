//! Which tokens a model's KV cache holds, and which to feed it next.

use crate::Reuse;

/// A prompt is fed in chunks, each of which starts at a multiple of the chunk's length.
pub(crate) struct KvCache {
    tokens: Vec<u32>,
    chunk_len: usize,
    /// The most tokens in the next call. It is below `chunk_len` once a call has run out of memory.
    call_len: usize,
    /// How many whole chunks, from the start, were each fed in one call.
    exact_chunks: usize,
}

impl KvCache {
    pub fn new(chunk_len: usize) -> Self {
        Self { tokens: Vec::new(), chunk_len, call_len: chunk_len, exact_chunks: 0 }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Forgets the tokens that cannot serve for a prompt that starts with `reusable`.
    pub fn rewind_for(&mut self, reusable: &[u32], reuse: Reuse) {
        let pairs = self.tokens.iter().zip(reusable);
        let common = pairs.take_while(|(cached, wanted)| cached == wanted).count();
        let kept = match reuse {
            Reuse::Nothing => 0,
            Reuse::Everything => common,
            // Calls of other lengths round differently.
            Reuse::Exact => {
                // How this prompt is cut must not depend on what an earlier one ran into.
                self.call_len = self.chunk_len;
                self.exact_chunks.min(common / self.chunk_len) * self.chunk_len
            }
        };
        self.exact_chunks = self.exact_chunks.min(kept / self.chunk_len);
        self.tokens.truncate(kept);
    }

    /// What the next call gets of `all`, which starts with the cached tokens.
    pub fn next_call<'a>(&self, all: &'a [u32]) -> &'a [u32] {
        &all[self.len()..all.len().min(self.len() + self.call_len)]
    }

    /// Makes later calls shorter, because one ran out of memory.
    pub fn limit_calls(&mut self, len: usize) {
        self.call_len = len;
    }

    /// Makes each token a chunk, because the model reads only the first that it is given.
    pub fn feed_singly(&mut self) {
        self.exact_chunks *= self.chunk_len;
        (self.chunk_len, self.call_len) = (1, 1);
    }

    /// Notes the tokens that one call has read.
    pub fn push(&mut self, read: &[u32]) {
        if read.len() == self.chunk_len && self.len() == self.exact_chunks * self.chunk_len {
            self.exact_chunks += 1;
        }
        self.tokens.extend(read);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length of each call that `prompt` takes.
    fn calls(cache: &mut KvCache, prompt: &[u32], reuse: Reuse) -> Vec<usize> {
        cache.rewind_for(&prompt[..prompt.len() - 1], reuse);
        let call = || {
            let read = cache.next_call(prompt);
            cache.push(read);
            Some(read.len()).filter(|&len| len > 0)
        };
        std::iter::from_fn(call).collect()
    }

    #[test]
    fn exact_reuse_keeps_only_chunks_that_came_whole() {
        let (cache, prompt) = (&mut KvCache::new(4), &Vec::from_iter(0..10));
        assert_eq!(calls(cache, prompt, Reuse::Nothing), [4, 4, 2]);
        assert_eq!(calls(cache, prompt, Reuse::Exact), [2]);
        assert_eq!(calls(cache, &prompt[..8], Reuse::Exact), [4]);
        assert_eq!(calls(cache, &prompt[..7], Reuse::Everything), [1]);
        assert_eq!(calls(cache, prompt, Reuse::Exact), [4, 2]);
        cache.limit_calls(2);
        assert_eq!(calls(cache, prompt, Reuse::Nothing), [2; 5]);
        assert_eq!(calls(cache, prompt, Reuse::Exact), [4, 4, 2]);
    }
}

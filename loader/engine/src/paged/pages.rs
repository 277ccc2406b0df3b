//! Which pages of the KV cache are in use, and which tokens the full ones hold.

use std::collections::{BTreeMap, HashMap};

use crate::memory::PAGE_TOKENS;

/// A salt, the page that holds the tokens before, and a full page's tokens. Two pages with one key
/// have the same bits.
type Key = (u64, Option<u32>, [u32; PAGE_TOKENS]);

#[derive(Default)]
struct Page {
    users: usize,
    /// Set while it can be found.
    key: Option<Key>,
    /// Tells it from all that it has held before.
    serial: u64,
    /// When its last user left.
    released: u64,
}

/// A page's users also use all pages before it, and give the later ones back first. So a page is
/// evicted before those that its key leads to.
pub(super) struct Pages {
    capacity: usize,
    /// Only those that have ever been taken, since the others cost no memory.
    all: Vec<Page>,
    empty: Vec<u32>,
    by_key: HashMap<Key, u32>,
    /// Full pages with no user, the least recently used first.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Self {
        let (by_key, idle) = Default::default();
        Self { capacity, all: Vec::new(), empty: Vec::new(), by_key, idle, clock: 0 }
    }

    /// How many have ever been taken.
    pub fn touched(&self) -> usize {
        self.all.len()
    }

    /// How many can be taken.
    pub fn available(&self) -> usize {
        self.capacity - self.all.len() + self.empty.len() + self.idle.len()
    }

    /// The pages that hold a start of `tokens`.
    pub fn find(&self, salt: u64, tokens: &[u32]) -> Vec<u32> {
        let mut found = Vec::new();
        for &page_tokens in tokens.as_chunks().0 {
            let Some(&page) = self.by_key.get(&(salt, found.last().copied(), page_tokens)) else {
                break;
            };
            found.push(page);
        }
        found
    }

    /// A number for the tokens up to the end of a page that can be found, which no others get.
    pub fn serial(&self, page: u32) -> u64 {
        self.all[page as usize].serial
    }

    /// How many of these have no user.
    pub fn idle_among(&self, pages: &[u32]) -> usize {
        pages.iter().filter(|&&page| self.all[page as usize].users == 0).count()
    }

    /// Adds a user to a page that was found.
    pub fn share(&mut self, page: u32) {
        let Page { users, released, .. } = &mut self.all[page as usize];
        if *users == 0 {
            self.idle.remove(released);
        }
        *users += 1;
    }

    /// A page to write to.
    pub fn take(&mut self) -> Option<u32> {
        let page = match self.empty.pop() {
            Some(page) => page,
            None if self.all.len() < self.capacity => {
                self.all.push(Page::default());
                self.all.len() as u32 - 1
            }
            None => self.idle.pop_first()?.1,
        };
        let taken =
            std::mem::replace(&mut self.all[page as usize], Page { users: 1, ..Page::default() });
        taken.key.map(|key| self.by_key.remove(&key));
        Some(page)
    }

    /// Makes the last of `table`, which is now full, one that can be found. If its tokens are
    /// cached already, that page takes its place.
    pub fn publish(&mut self, salt: u64, table: &mut [u32], tokens: [u32; PAGE_TOKENS]) {
        let Some((own, earlier)) = table.split_last_mut() else { return };
        let key = (salt, earlier.last().copied(), tokens);
        let cached = *self.by_key.entry(key).or_insert(*own);
        if cached == *own {
            self.clock += 1;
            let page = &mut self.all[cached as usize];
            (page.key, page.serial) = (Some(key), self.clock);
        } else {
            self.share(cached);
            self.release(&[std::mem::replace(own, cached)]);
        }
    }

    /// Takes a user from each of a sequence's pages.
    pub fn release(&mut self, table: &[u32]) {
        for &number in table.iter().rev() {
            let page = &mut self.all[number as usize];
            page.users -= 1;
            match (page.users, page.key) {
                (0, None) => self.empty.push(number),
                (0, Some(_)) => {
                    self.clock += 1;
                    page.released = self.clock;
                    self.idle.insert(self.clock, number);
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Caches a text with a page for each of `words`, and says how many were there already.
    fn read(pages: &mut Pages, words: &[u32]) -> usize {
        let tokens = Vec::from_iter(words.iter().flat_map(|&word| [word; PAGE_TOKENS]));
        let mut table = pages.find(0, &tokens);
        let found = table.len();
        table.iter().for_each(|&page| pages.share(page));
        for &word in &words[found..] {
            table.push(pages.take().unwrap());
            pages.publish(0, &mut table, [word; PAGE_TOKENS]);
        }
        pages.release(&table);
        found
    }

    #[test]
    fn the_least_recently_used_text_loses_its_end_first() {
        let pages = &mut Pages::new(6);
        assert_eq!(
            [&[1, 2, 3][..], &[4, 2], &[1, 2, 3], &[5, 6]].map(|it| read(pages, it)),
            [0, 0, 3, 0]
        );
        assert_eq!([&[1, 2, 3][..], &[4, 2]].map(|it| read(pages, it)), [3, 1]);
        assert_eq!(pages.available(), 6);
    }

    #[test]
    fn a_page_that_is_computed_twice_is_kept_once() {
        let pages = &mut Pages::new(2);
        let mut tables = [(); 2].map(|()| [pages.take().unwrap()]);
        tables.iter_mut().for_each(|table| pages.publish(0, table, [7; PAGE_TOKENS]));
        assert_eq!((tables[0], pages.available()), (tables[1], 1));
    }
}

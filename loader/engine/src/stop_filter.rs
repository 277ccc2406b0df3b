//! Ends a text before the first stop text, holding back whatever may turn out to start one.

pub struct StopFilter<'a> {
    stops: &'a [String],
    held: String,
    has_stopped: bool,
}

impl<'a> StopFilter<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        Self { stops, held: String::new(), has_stopped: false }
    }

    /// The text that is now known to come before any stop.
    pub fn push(&mut self, piece: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        self.held += piece;
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(start);
            self.has_stopped = true;
            return std::mem::take(&mut self.held);
        }
        let may_start = |&at: &usize| self.stops.iter().any(|it| it.starts_with(&self.held[at..]));
        let sure = self.held.char_indices().map(|(at, _)| at).find(may_start);
        self.held.drain(..sure.unwrap_or(self.held.len())).collect()
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    pub fn finish(self) -> String {
        self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filtered(stops: &[&str], pieces: &[&str]) -> Vec<String> {
        let stops = Vec::from_iter(stops.iter().map(|it| it.to_string()));
        let mut filter = StopFilter::new(&stops);
        let mut passed = Vec::from_iter(pieces.iter().map(|piece| filter.push(piece)));
        passed.push(filter.finish());
        passed
    }

    #[test]
    fn a_stop_is_found_across_pieces_and_never_shown() {
        assert_eq!(filtered(&["é你"], &["aé", "é", "你b", "c"]), ["a", "é", "", "", ""]);
        assert_eq!(filtered(&["cd", "bcde"], &["abcdef"]), ["a", ""]);
    }

    #[test]
    fn a_false_start_is_given_back() {
        assert_eq!(filtered(&["abc"], &["xab", "x", "a"]), ["x", "abx", "", "a"]);
    }
}

//! What clients call a model's inputs and outputs.

/// The inputs or the outputs of a model.
pub struct Side<'a> {
    /// As the loader gives them: a keyword, or else the position.
    keys: &'a [String],
    prefix: &'static str,
}

impl<'a> Side<'a> {
    pub fn inputs(keys: &'a [String]) -> Self {
        Self { keys, prefix: "INPUT" }
    }

    pub fn outputs(keys: &'a [String]) -> Self {
        Self { keys, prefix: "OUTPUT" }
    }

    pub fn name(&self, position: usize) -> String {
        let key = &self.keys[position];
        if *key == position.to_string() {
            format!("{}__{position}", self.prefix)
        } else {
            key.clone()
        }
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.keys.len()).map(|position| self.name(position))
    }

    /// As for Triton, any name that ends in `__N` means position N.
    pub fn position(&self, name: &str) -> Result<usize, String> {
        let numbered = || name.rsplit_once("__")?.1.parse().ok().filter(|&it| it < self.keys.len());
        self.keys.iter().position(|key| key == name).or_else(numbered).ok_or_else(|| {
            let (side, names) =
                (self.prefix.to_lowercase(), Vec::from_iter(self.names()).join(", "));
            format!("there is no {side} called {name}; the {side}s are {names}")
        })
    }
}

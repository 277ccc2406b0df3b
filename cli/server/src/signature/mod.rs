//! What clients call a model's tensors, and what a Triton configuration says of them.

pub mod datatypes;
mod port;

use aotload::{CallDescription, Input};
pub use port::Port;

use crate::triton_config::{self, Config, DynamicBatching};

pub struct Signature {
    /// Empty if the artifact does not tell.
    pub inputs: Vec<Input>,
    pub call: CallDescription,
    /// Of the inputs and of the outputs.
    ports: [Vec<Port>; 2],
    /// If not 0, the first dimension of every tensor counts items.
    pub max_batch_size: usize,
    pub batching: Option<DynamicBatching>,
}

impl Signature {
    /// The error says how the configuration contradicts the artifact.
    pub fn new(inputs: Vec<Input>, call: CallDescription, config: &Config) -> Result<Self, String> {
        let max_batch_size = config.max_batch_size;
        let batching = config.dynamic_batching.clone().filter(|_| max_batch_size > 0);
        let mut this = Self { inputs, call, ports: Default::default(), max_batch_size, batching };
        let given = this.input_side(config.input.iter().map(|it| &*it.name));
        let is_batched = max_batch_size > 0;
        this.ports = [
            given.ports_of(&config.input, is_batched)?,
            this.output_side().ports_of(&config.output, is_batched)?,
        ];
        let [inputs, outputs] = &this.ports;
        let side = this.input_side([]);
        if let Some(at) =
            (0..side.keys.len()).find(|&at| !inputs.is_empty() && side.port(at).is_none())
        {
            return Err(format!("it lacks the input {}", side.name(at)));
        }
        for (at, input) in this.inputs.iter().enumerate() {
            side.port(at).map_or(Ok(()), |port| port.check_against(input))?;
            if is_batched && input.shape().first().is_none_or(|it| *it.end() < max_batch_size) {
                let name = side.name(at);
                return Err(format!(
                    "its max_batch_size is {max_batch_size}, and the artifact takes {name} as {input}"
                ));
            }
        }
        outputs
            .iter()
            .try_for_each(|it| it.check_against_fixed(&this.call.output_sizes[it.position]))?;
        Ok(this)
    }

    /// Some artifacts leave open which keywords are theirs, so the names that are used choose.
    pub fn input_side<'a>(&self, used: impl IntoIterator<Item = &'a str> + Clone) -> Side<'_> {
        let side = |keys| Side {
            keys,
            subscripts: &self.call.subscripts[0],
            ports: &self.ports[0],
            prefix: "INPUT",
        };
        let mut sides = self.call.possible_input_keys.iter().map(|keys| side(keys));
        let fits = |side: &Side| {
            let mut names = used.clone().into_iter().peekable();
            names.peek().is_some() && names.all(|it| side.position(it).is_ok())
        };
        sides.find(fits).unwrap_or(side(&self.call.input_keys))
    }

    pub fn output_side(&self) -> Side<'_> {
        let CallDescription { output_keys: keys, subscripts: [_, subscripts], .. } = &self.call;
        Side { keys, subscripts, ports: &self.ports[1], prefix: "OUTPUT" }
    }
}

/// As the protocol writes a shape.
pub fn with_any_size(sizes: &[Option<usize>]) -> Vec<i64> {
    sizes.iter().map(|it| it.map_or(-1, |size| size as i64)).collect()
}

/// The inputs or the outputs of a model.
pub struct Side<'a> {
    /// As the loader gives them: a keyword, or else the position.
    keys: &'a [String],
    subscripts: &'a [String],
    /// Those that the configuration lists.
    pub ports: &'a [Port],
    prefix: &'static str,
}

impl<'a> Side<'a> {
    pub fn port(&self, position: usize) -> Option<&'a Port> {
        self.ports.iter().find(|it| it.position == position)
    }

    pub fn name(&self, position: usize) -> String {
        match (self.port(position), &self.keys[position]) {
            (Some(port), _) => port.name.clone(),
            (_, key) if *key == position.to_string() => format!("{}__{position}", self.prefix),
            (_, key) => key.clone(),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.keys.len()).map(|position| self.name(position))
    }

    /// As for Triton, any name that ends in `__N` means position N, and `ARGS[0]`, `KWARGS[key]` and
    /// `RESULT[key]` follow the exported call.
    pub fn position(&self, name: &str) -> Result<usize, String> {
        let listed = self.ports.iter().find(|it| it.name == name).map(|it| it.position);
        let roots = match self.prefix {
            "INPUT" => &[("ARGS", "[0]"), ("KWARGS", "[1]")][..],
            _ => &[("RESULT", "")],
        };
        let subscripted = || {
            let path = roots
                .iter()
                .find_map(|(root, it)| Some(format!("{it}{}", name.strip_prefix(root)?)))?;
            self.subscripts.iter().position(|it| *it == path)
        };
        let numbered = || name.rsplit_once("__")?.1.parse().ok().filter(|&it| it < self.keys.len());
        let keyed = || self.keys.iter().position(|key| key == name);
        listed.or_else(keyed).or_else(subscripted).or_else(numbered).ok_or_else(|| {
            let (side, names) =
                (self.prefix.to_lowercase(), Vec::from_iter(self.names()).join(", "));
            format!("there is no {side} called {name}; the {side}s are {names}")
        })
    }

    /// Names of the operator's own go by their order, as in Triton's PyTorch backend, if the
    /// artifact has none to contradict them.
    fn ports_of(
        &self,
        listed: &[triton_config::Port],
        is_batched: bool,
    ) -> Result<Vec<Port>, String> {
        let is_free = |name: &str| {
            self.position(name).is_err() && !name.contains('[') && !name.contains("__")
        };
        let has_no_names = self.keys.iter().enumerate().all(|(at, key)| *key == at.to_string());
        let is_in_order = listed.len() == self.keys.len()
            && (has_no_names || listed.len() == 1)
            && listed.iter().all(|it| is_free(&it.name));
        let mut ports = Vec::<Port>::new();
        for (at, given) in listed.iter().enumerate() {
            let position = if is_in_order { at } else { self.position(&given.name)? };
            if let Some(twin) =
                ports.iter().find(|it| it.position == position || it.name == given.name)
            {
                return Err(format!(
                    "it lists one tensor as both {} and {}",
                    twin.name, given.name
                ));
            }
            ports.push(Port::new(given, position, is_batched)?);
        }
        Ok(ports)
    }
}

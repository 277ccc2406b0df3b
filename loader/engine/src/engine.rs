//! The engine: requests are added, and each step takes them a little further.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use aotload::Model;
use aotload::manifest::Convention;
use aotload_text::{ChatTemplate, Tokenizer};

use crate::generation_config::GenerationConfig;
use crate::language_model::LanguageModel;
use crate::paged::Paged;
use crate::sampler::random_seed;
use crate::sequence::{AcceptedRequest, Outbox, Sequence};
use crate::single::Single;
use crate::{Encoder, EngineOptions, Error, Event, Prompt, Request, RequestId, Result};

/// A language model with its KV cache, and the texts that it is writing.
///
/// On the CPU, a request with a seed gets the same answer whatever else is running or cached.
pub struct Engine {
    model: LanguageModel,
    runner: Runner,
    parallel: usize,
    config: Arc<GenerationConfig>,
    /// Its key is secret, so nobody can find a salt that passes for another.
    salt_hasher: RandomState,
    tokenizer: Option<Arc<Tokenizer>>,
    /// A chat is refused with this error, if the model has no template that works.
    template: Result<ChatTemplate>,
    waiting: VecDeque<Sequence>,
    pub(crate) outbox: Outbox,
    requests_added: u64,
}

enum Runner {
    Single(Box<Single>),
    Paged(Box<Paged>),
}

impl Engine {
    /// With no tokenizer, and no weights read yet. The model's input checks must be off, so that a
    /// static export shows itself.
    #[doc(hidden)]
    pub fn from_model(model: Model, options: &EngineOptions) -> Result<Self> {
        let model = LanguageModel::new(model)?;
        let config = match options.load.attachment(model.model.path(), "generation_config.json")? {
            None => GenerationConfig::torchchats(),
            Some(json) => GenerationConfig::parse(&json).map_err(|problem| {
                Error::BadGenerationConfig { model: model.shown_path(), problem }
            })?,
        };
        let (runner, parallel) = match model.generation.convention {
            Convention::Paged(ref layout) => {
                (Runner::Paged(Paged::new(&model, layout, options)?.into()), options.parallel)
            }
            Convention::Single { index_types, gives_last_logits_only: last_only } => {
                let single = Single::new(&model, index_types, last_only, options.usual_chunk());
                (Runner::Single(single.into()), 1)
            }
        };
        Ok(Self {
            model,
            runner,
            parallel,
            config: config.into(),
            salt_hasher: RandomState::new(),
            tokenizer: None,
            template: Err(Error::NoTokenizer),
            waiting: VecDeque::new(),
            outbox: Outbox::default(),
            requests_added: 0,
        })
    }

    /// Queues a request, or refuses one that could never run. Each of its samples will have an
    /// [`Event::Ended`].
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        self.accept(request, false)
    }

    pub(crate) fn accept(
        &mut self,
        mut request: Request,
        keeps_distributions: bool,
    ) -> Result<RequestId> {
        request.check()?;
        let prompt =
            self.encode(&std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new())))?;
        for &token in request.stop_tokens.iter().chain(request.sampling.biases.keys()) {
            self.check_token(token.into())?;
        }
        if !request.stop_texts.is_empty() && self.tokenizer.is_none() {
            return Err(Error::NoTokenizer);
        }
        self.config.complete(&mut request, prompt.len(), self.tokenizer.is_some())?;
        self.requests_added += 1;
        let (id, seed) =
            (RequestId(self.requests_added), request.sampling.seed.unwrap_or_else(random_seed));
        let (tokenizer, context) = (self.tokenizer.clone(), self.context());
        let (config, cache_salt) =
            (Arc::clone(&self.config), self.salt_hasher.hash_one(&request.cache_salt));
        let job = Arc::new(AcceptedRequest {
            id,
            request,
            prompt,
            tokenizer,
            config,
            context,
            cache_salt,
            keeps_distributions,
        });
        for sample in 0..job.request.samples {
            match Sequence::new(Arc::clone(&job), sample, seed.wrapping_add(sample as u64)) {
                done if done.has_ended() => self.outbox.events.push_back(done.into_last_event()),
                sequence => self.waiting.push_back(sequence),
            }
        }
        Ok(id)
    }

    /// Calls the model once, for tokens of each text that is being written and a chunk of prompts.
    /// If that call fails, so do the texts in it, and the others go on.
    pub fn step(&mut self) -> Vec<Event> {
        self.advance();
        self.outbox.events.drain(..).collect()
    }

    pub(crate) fn advance(&mut self) {
        let Self { model, waiting, outbox, .. } = self;
        match &mut self.runner {
            Runner::Single(single) => single.step(model, waiting, outbox),
            Runner::Paged(paged) => paged.step(model, waiting, outbox),
        }
        self.end_running(Sequence::has_ended);
    }

    /// Ends a request's texts where they are, and the next step reports them. One that has ended
    /// already is left alone.
    pub fn cancel(&mut self, request: RequestId) {
        self.end_running(|it| it.job.id == request);
        // The queue is in the order of the requests.
        let [start, end] =
            [0, 1].map(|past| self.waiting.partition_point(|it| it.job.id.0 < request.0 + past));
        self.outbox.events.extend(self.waiting.drain(start..end).map(Sequence::into_last_event));
    }

    fn end_running(&mut self, is_chosen: impl Fn(&Sequence) -> bool) {
        let ended = match &mut self.runner {
            Runner::Single(single) => single.remove(is_chosen),
            Runner::Paged(paged) => paged.remove(is_chosen),
        };
        self.outbox.events.extend(ended.into_iter().map(Sequence::into_last_event));
    }

    /// Whether a step would have nothing to do or to report.
    pub fn is_idle(&self) -> bool {
        let is_resting = match &self.runner {
            Runner::Single(single) => single.is_idle(),
            Runner::Paged(paged) => paged.is_idle(),
        };
        is_resting && self.waiting.is_empty() && self.outbox.events.is_empty()
    }

    /// The prompt's tokens, if the model can take them.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.encoder().encode(prompt)
    }

    /// The text of tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.tokenizer.as_ref().ok_or(Error::NoTokenizer)?.decode(tokens)?)
    }

    /// The most tokens in a text: the model's own limit, or what the KV cache has room for.
    pub fn context(&self) -> usize {
        match &self.runner {
            Runner::Single(_) => self.model.generation.context,
            Runner::Paged(paged) => self.model.generation.context.min(paged.capacity()),
        }
    }

    /// How many sequences run side by side at most.
    pub fn parallel(&self) -> usize {
        self.parallel
    }

    /// What the exporter called the model, or else the name of its file.
    pub fn name(&self) -> String {
        self.model.name()
    }

    /// Where its tokenizer was found, if it has one: a path, or "in" and the package's.
    pub fn tokenizer_name(&self) -> Option<&str> {
        self.tokenizer.as_deref().map(Tokenizer::name)
    }

    /// For its report and its working memory.
    pub fn model(&self) -> &Model {
        &self.model.model
    }
}

impl Engine {
    /// Starts reading the weights, and finds the vocabulary.
    pub(crate) fn warm_up(&mut self) -> Result<()> {
        self.model.model.read_ahead();
        if let (None, Runner::Single(single)) = (self.vocabulary(), &mut self.runner) {
            self.model.generation.vocabulary = Some(single.find_vocabulary(&mut self.model)?);
        }
        Ok(())
    }

    pub(crate) fn set_tokenizer(
        &mut self,
        tokenizer: Tokenizer,
        template: Result<ChatTemplate>,
    ) -> Result<()> {
        self.vocabulary().map(|vocabulary| tokenizer.check_fits(vocabulary)).transpose()?;
        (self.tokenizer, self.template) = (Some(tokenizer.into()), template);
        Ok(())
    }
}

/// What the `aotload` command needs beyond the public interface. It may change in any release.
#[doc(hidden)]
impl Engine {
    pub fn encoder(&self) -> Encoder {
        Encoder {
            model: self.model.shown_path(),
            tokenizer: self.tokenizer.clone(),
            template: self.template.clone(),
            model_context: self.model.generation.context,
            context: self.context(),
            vocabulary: self.model.generation.vocabulary,
        }
    }

    pub fn vocabulary(&self) -> Option<usize> {
        self.model.generation.vocabulary
    }

    pub fn check_token(&self, token: i64) -> Result<u32> {
        self.model.check_token(token)
    }

    /// Such as "stories, native on cpu".
    pub fn description(&self) -> String {
        let report = self.model().report();
        format!("{}, {} on {}", self.name(), report.backend, report.device)
    }

    /// The weights that a decoding step of one sequence reads.
    pub fn bytes_per_token(&self) -> u64 {
        self.model.generation.bytes_per_token
    }

    pub fn speculates(&self) -> bool {
        matches!(&self.runner, Runner::Paged(paged) if paged.speculation.is_some())
    }

    /// The size of the KV cache, unless the model holds its own.
    pub fn kv_bytes(&self) -> u64 {
        if let Runner::Paged(paged) = &self.runner { paged.cache_bytes() } else { 0 }
    }
}

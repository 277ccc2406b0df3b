//! `aotload_engine`

use std::ffi::{c_int, c_void};

use aotload_bindings::options::{of_engine, of_request};
use aotload_engine::{Completion, Event, Message, Piece, Prompt};
use serde_json::json;

use crate::arguments::{List, MOST_ITEMS, Out, Text};
use crate::call::call;
use crate::error::{Error, Kind, Result};
use crate::info::Info;
use crate::object::{Mut, Opaque, Ref};
use crate::options::{self, Options};
use crate::source::{ArtifactSource, Guarded};

pub struct Engine(Guarded<aotload_engine::Engine>);

impl Opaque for Engine {
    const NAME: &str = "aotload_engine";
    const TAG: [u8; 8] = *b"aotENGIN";
}

fn load(source: &ArtifactSource, options: &Ref<Options>) -> Result<Engine> {
    let options = options::read(options, of_engine)?;
    // SAFETY: C has no `unsafe`. The header tells the caller to load only what it trusts.
    source.load(|path| Ok(unsafe { options.load(path) }?)).map(Engine)
}

#[unsafe(no_mangle)]
extern "C" fn aotload_engine_load(
    path: Text,
    options: Ref<Options>,
    engine: Out<Mut<Engine>>,
) -> Mut<Error> {
    engine.make("engine", || load(&ArtifactSource::Path(path), &options))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_engine_load_bytes(
    bytes: *const c_void,
    size: usize,
    options: Ref<Options>,
    engine: Out<Mut<Engine>>,
) -> Mut<Error> {
    engine.make("engine", || load(&ArtifactSource::Bytes(bytes, size), &options))
}

type TokenCallback = Option<unsafe extern "C" fn(*mut c_void, u32, Text, usize) -> c_int>;

struct Listener(TokenCallback, *mut c_void);

impl Listener {
    fn wants_more_after(&self, Piece { token, text, .. }: &Piece) -> bool {
        let (len, terminated) = (text.len(), format!("{text}\0"));
        let text = Text::of_terminated(&terminated);
        // SAFETY: the caller has asked for these calls, and the text outlives this one.
        self.0.is_none_or(|callback| unsafe { callback(self.1, *token, text, len) } == 0)
    }
}

fn complete(
    engine: &Mut<Engine>,
    prompt: impl FnOnce() -> Result<Prompt>,
    options: &Ref<Options>,
    listener: &Listener,
    completion: &Out<Mut<Info>>,
) -> Mut<Error> {
    call(|| {
        completion.set(Mut::NULL);
        let engine = engine.get("engine")?;
        let prompt = prompt()?;
        let request = options::read(options, |given| of_request(prompt, given))?;
        let ended = engine.0.write(|engine| {
            let mut events = engine.stream([request])?;
            while let Some(event) = events.next() {
                match event {
                    Event::Ended { outcome, .. } => return Ok(outcome?),
                    Event::Piece { piece, .. } if !listener.wants_more_after(&piece) => {
                        events.cancel()
                    }
                    _ => {}
                }
            }
            Err(Error::new(Kind::Internal, "the engine has lost a request".into()))
        })?;
        if !completion.is_null() {
            completion.set(Mut::new(summary(ended)));
        }
        Ok(())
    })
}

fn summary(completion: Completion) -> Info {
    Info::from_iter([
        ("text", completion.text),
        ("stop_reason", json!(completion.stop_reason).as_str().unwrap_or_default().into()),
        ("prompt_tokens", completion.prompt_len.to_string()),
        ("reused_tokens", completion.reused_len.to_string()),
        ("new_tokens", completion.tokens.len().to_string()),
        ("seed", completion.seed.to_string()),
        ("prefill_seconds", completion.prefill.as_secs_f64().to_string()),
        ("decode_seconds", completion.decode.as_secs_f64().to_string()),
    ])
}

#[unsafe(no_mangle)]
extern "C" fn aotload_engine_generate(
    engine: Mut<Engine>,
    prompt: Text,
    options: Ref<Options>,
    callback: TokenCallback,
    context: *mut c_void,
    completion: Out<Mut<Info>>,
) -> Mut<Error> {
    let prompt = || Ok(prompt.utf8("prompt")?.into());
    complete(&engine, prompt, &options, &Listener(callback, context), &completion)
}

#[unsafe(no_mangle)]
extern "C" fn aotload_engine_chat(
    engine: Mut<Engine>,
    roles: List<Text>,
    contents: List<Text>,
    count: usize,
    options: Ref<Options>,
    callback: TokenCallback,
    context: *mut c_void,
    completion: Out<Mut<Info>>,
) -> Mut<Error> {
    // SAFETY: the header gives both lists this count.
    let (roles, contents) = unsafe { (roles.with_len(count), contents.with_len(count)) };
    let message = |(role, content): (&Text, &Text)| {
        let fields = json!({ "role": role.utf8("a role")?, "content": content.utf8("a content")? });
        serde_json::from_value::<Message>(fields).map_err(Error::argument)
    };
    let prompt = || {
        let roles = roles.read("roles", MOST_ITEMS)?.iter();
        let messages = roles.zip(contents.read("contents", MOST_ITEMS)?).map(message);
        Ok(messages.collect::<Result<Vec<_>>>()?.into())
    };
    complete(&engine, prompt, &options, &Listener(callback, context), &completion)
}

#[unsafe(no_mangle)]
extern "C" fn aotload_engine_report(engine: Ref<Engine>, report: Out<Mut<Info>>) -> Mut<Error> {
    report.make("report", || {
        engine.get("engine")?.0.read(|engine| {
            let more = json!({"context": engine.context(), "tokenizer": engine.tokenizer_name()});
            Ok(Info::report(engine.model(), &more))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_engine_free(engine: Mut<Engine>) {
    engine.free();
}

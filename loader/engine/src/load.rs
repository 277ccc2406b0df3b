//! How an engine is loaded, for the command, the server, Python and C alike.

use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use aotload_text::{ChatTemplate, Tokenizer, TokenizerFiles};

use crate::{Engine, EngineOptions, Error, Result, TokenizerNeed};

impl EngineOptions {
    /// Loads a language model with its tokenizer. If it has none, it takes only token ids.
    ///
    /// # Safety
    /// An artifact is native code, and loading it runs that code. You must trust the file.
    #[expect(unsafe_code, reason = "the caller's trust is passed on")]
    pub unsafe fn load(&self, path: impl AsRef<Path>) -> Result<Engine> {
        let path = path.as_ref();
        thread::scope(|scope| {
            // The tokenizer takes longer than the model, so it is read meanwhile.
            let read = || self.read_tokenizer(path);
            let reader = thread::Builder::new().spawn_scoped(scope, read);
            // SAFETY: the caller trusts the file, and the engine checks the inputs that it makes.
            let model = unsafe { self.model_options(path).load(path) }?;
            let mut engine = Engine::from_model(model, self)?;
            if self.warms_up {
                engine.warm_up()?;
            }
            let found = match reader {
                Ok(reader) => reader.join().unwrap_or_else(|panic| resume_unwind(panic)),
                Err(_) => read(),
            };
            if let Some((tokenizer, template)) = found? {
                engine.set_tokenizer(tokenizer, template)?;
            }
            // A template that nobody has asked for need not keep plain text from working.
            if self.chat_template.is_some() || self.template_arguments.is_some() {
                engine.encoder().template()?;
            }
            Ok(engine)
        })
    }

    fn read_tokenizer(&self, artifact: &Path) -> Result<Option<(Tokenizer, Result<ChatTemplate>)>> {
        let Some(files) = self.tokenizer_files(artifact)? else { return Ok(None) };
        let tokenizer = Tokenizer::new(files)?;
        let arguments = self.template_arguments.clone();
        let template = ChatTemplate::require(self.chat_template.as_deref(), arguments, &tokenizer);
        Ok(Some((tokenizer, template.map_err(Error::from))))
    }

    /// The tokenizer that was given, or else the package's own, the first in the given folders, or
    /// the one beside the artifact.
    #[doc(hidden)]
    pub fn tokenizer_files(&self, artifact: &Path) -> Result<Option<TokenizerFiles>> {
        if let Some(path) = &self.tokenizer {
            return Ok(Some(TokenizerFiles::read(path)?));
        } else if self.tokenizer_need == TokenizerNeed::Unused {
            return Ok(None);
        }
        if let Some(files) = TokenizerFiles::among(self.load.attachments(artifact)?, artifact)? {
            return Ok(Some(files));
        }
        let (folders, beside) = (&self.tokenizer_folders, artifact.with_file_name(""));
        let mut paths = folders.iter().chain([&beside]).map(|it| TokenizerFiles::path_in(it));
        // A broken link counts, so that it is reported and not passed over.
        match paths.find(|path| path.symlink_metadata().is_ok()) {
            Some(path) => Ok(Some(TokenizerFiles::read(&path)?)),
            None if self.tokenizer_need == TokenizerNeed::Optional => Ok(None),
            None => Err(Error::TokenizerNotFound {
                model: artifact.display().to_string(),
                other_places: folders.iter().map(|it| format!(" or in {}", it.display())).collect(),
            }),
        }
    }
}

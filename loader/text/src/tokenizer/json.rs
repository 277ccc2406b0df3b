//! Hugging Face's `tokenizer.json`.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{
    AddedToken, DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, OffsetType,
    PostProcessorWrapper, PreTokenizer, PreTokenizerWrapper, TokenizerImpl,
};

use super::bpe::Bpe;
use super::{Codec, Outcome, Reveal, Settings, fallback_byte};

type Pipeline<M> =
    TokenizerImpl<M, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

struct Json<M> {
    pipeline: Pipeline<M>,
}

pub(super) fn parse(text: &str, settings: &Settings) -> Result<Box<dyn Codec>, String> {
    let parsed =
        parse_with::<Bpe>(text, settings).or_else(|_| parse_with::<ModelWrapper>(text, settings));
    parsed.map_err(|error| format!("is not a valid tokenizer.json: {error}"))
}

fn parse_with<M>(text: &str, settings: &Settings) -> Outcome<Box<dyn Codec>>
where
    M: Model + DeserializeOwned + Send + Sync + 'static,
{
    let mut pipeline: Pipeline<M> = serde_json::from_str(text)?;
    // Left over from training, these would silently cut or pad the prompt.
    pipeline.with_padding(None).with_truncation(None)?;
    settings.prefix_space().map_or(Ok(()), |scheme| set_prefix_space(&mut pipeline, scheme))?;
    let missing = missing_tokens(&pipeline, settings);
    if !missing.is_empty() {
        pipeline.add_tokens(missing)?;
    }
    Ok(Box::new(Json { pipeline }))
}

/// A file of Llama 2's time puts a space before each run of text, whatever its settings say.
fn set_prefix_space<M: Model>(pipeline: &mut Pipeline<M>, scheme: PrependScheme) -> Outcome<()> {
    let is_prepend = |step: &NormalizerWrapper| matches!(step, NormalizerWrapper::Prepend(_));
    let prepends = match pipeline.get_normalizer() {
        Some(NormalizerWrapper::Sequence(steps)) => steps.as_ref().iter().any(is_prepend),
        only => only.is_some_and(is_prepend),
    };
    let has_metaspace =
        matches!(pipeline.get_pre_tokenizer(), Some(PreTokenizerWrapper::Metaspace(_)));
    if prepends || has_metaspace && scheme == PrependScheme::Never {
        pipeline.with_normalizer(None::<NormalizerWrapper>)?;
        pipeline.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    }
    Ok(())
}

/// What transformers adds to the file's tokens, in the order that gives them their ids.
fn missing_tokens<M: Model>(pipeline: &Pipeline<M>, settings: &Settings) -> Vec<AddedToken> {
    let vocabulary = pipeline.get_added_vocabulary();
    let present = |token: &AddedToken| {
        vocabulary.get_added_tokens_decoder().get(vocabulary.get_vocab().get(&token.content)?)
    };
    let differs = |token: &&AddedToken| {
        present(token).is_none_or(|present| settings.has_described_tokens && present != *token)
    };
    let mut missing = Vec::from_iter(settings.added.values().filter(differs).cloned());
    for special in settings.special_tokens() {
        match missing.iter_mut().find(|token| token.content == special.content) {
            Some(token) => token.special = true,
            None if present(&special).is_none() => missing.push(special),
            None => {}
        }
    }
    missing
}

impl<M: Model + Send + Sync + 'static> Codec for Json<M> {
    fn sizes(&self) -> (usize, usize) {
        let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder().keys();
        let own = self.pipeline.get_vocab_size(false);
        (own, added.map(|&id| id as usize + 1).fold(own, usize::max))
    }

    fn specials(&self) -> BTreeMap<String, u32> {
        let added = self.pipeline.get_added_tokens_decoder().into_iter();
        let specials = added.filter(|(_, token)| token.special && !token.content.is_empty());
        specials.map(|(id, token)| (token.content, id)).collect()
    }

    fn encode_marked(&self, text: &str, reveal: Reveal) -> Outcome<Vec<u32>> {
        let pipeline = &self.pipeline;
        let added = pipeline.get_added_vocabulary();
        let mut words = added.extract_and_normalize(pipeline.get_normalizer(), text);
        words.normalize(|between| {
            if between.get().contains(|letter| reveal(letter) != letter) {
                between.map(reveal);
            }
            Ok(())
        })?;
        pipeline.get_pre_tokenizer().map_or(Ok(()), |it| it.pre_tokenize(&mut words))?;
        words.tokenize(|word| pipeline.get_model().tokenize(word.get()))?;
        Ok(words.into_encoding(None, 0, OffsetType::None)?.get_ids().into())
    }

    fn encode_prompt(&self, text: &str) -> Outcome<Vec<u32>> {
        Ok(self.pipeline.encode_fast(text, true)?.get_ids().into())
    }

    fn decode(&self, tokens: &[u32]) -> Outcome<String> {
        self.pipeline.decode(tokens, true)
    }

    fn raw_bytes(&self, token: u32) -> Option<Vec<u8>> {
        let piece = self.pipeline.id_to_token(token)?;
        let steps = match self.pipeline.get_decoder()? {
            DecoderWrapper::Sequence(sequence) => sequence.get_decoders(),
            only => std::slice::from_ref(only),
        };
        steps.iter().find_map(|step| match step {
            DecoderWrapper::ByteLevel(_) => piece.chars().map(byte_level_byte).collect(),
            DecoderWrapper::ByteFallback(_) => fallback_byte(&piece).map(|byte| vec![byte]),
            _ => None,
        })
    }
}

/// GPT-2's alphabet keeps the printable bytes, and numbers the others from U+0100 on.
fn byte_level_byte(letter: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|it| !is_printable(it)).nth(letter as usize - 0x100),
    }
}

#[cfg(test)]
mod tests {
    use std::any::Any;

    use serde_json::{Value, json};

    use super::*;

    fn parsed(file: &Value) -> Box<dyn Codec> {
        let nothing = Settings::parse(|_| Err(std::io::ErrorKind::NotFound.into()), str::to_owned);
        parse(&file.to_string(), &nothing.unwrap()).unwrap()
    }

    fn is_read_by_ours(file: &Value) -> bool {
        (parsed(file) as Box<dyn Any>).is::<Json<Bpe>>()
    }

    fn demo() -> Value {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/demo/tokenizer.json");
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    #[test]
    fn the_models_of_common_families_take_the_fast_reader() {
        let mut byte_level = demo();
        assert!(is_read_by_ours(&byte_level));

        // As Llama 3 and Qwen have it, in the older spelling of merges.
        let model = &mut byte_level["model"];
        let join =
            |pair: &Value| format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
        model["merges"] = model["merges"].as_array().unwrap().iter().map(join).collect();
        (model["ignore_merges"], model["end_of_word_suffix"]) = (json!(true), json!(""));
        assert!(is_read_by_ours(&byte_level));

        // As Llama 2, Mistral and Gemma have it.
        let texts = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).chain(["<unk>".into()]);
        let vocab = Value::from_iter(texts.zip(0..));
        assert!(is_read_by_ours(&json!({"model": {"type": "BPE", "vocab": vocab, "merges": [],
            "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true}})));
    }

    #[test]
    fn other_models_are_left_to_the_library() {
        let mut file = demo();
        file["model"]["dropout"] = json!(0.5);
        assert!(!is_read_by_ours(&file));
    }

    #[test]
    fn hidden_special_tokens_are_encoded_as_with_the_librarys_own_setting() {
        let (ours, mut theirs) =
            (parsed(&demo()), demo().to_string().parse::<tokenizers::Tokenizer>().unwrap());
        let text = format!("Once {} upon é", Vec::from_iter(ours.specials().into_keys()).concat());
        let marked = ours.encode_marked(&text, &|it| it).unwrap();
        assert_eq!(marked, theirs.encode(&*text, false).unwrap().get_ids());

        theirs.set_encode_special_tokens(true);
        let reveal = |it| if it == '\u{100000}' { '<' } else { it };
        let plain = ours.encode_marked(&text.replace('<', "\u{100000}"), &reveal).unwrap();
        assert_eq!(plain, theirs.encode(&*text, false).unwrap().get_ids());
        assert_ne!(plain, marked);
    }
}

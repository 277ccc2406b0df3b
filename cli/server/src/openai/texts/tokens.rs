//! Reads a request's texts, and makes them what an encoder takes.

use aotload::manifest::Encoding;
use aotload_text::{Encoded, EncoderTokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::claim::Claim;
use crate::error::ApiError;
use crate::openai::fields::Fields;
use crate::openai::lacking;

/// OpenAI's limit.
const MOST_TEXTS: usize = 2048;
/// A text's lists, its place in the queue and its part of the answer, apart from their contents.
const TEXT_BYTES: usize = 512;

pub enum Inputs {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
    Pairs { query: String, documents: Vec<String> },
}

impl Inputs {
    pub fn to_embed(fields: &mut Fields) -> Result<Self, ApiError> {
        let all = match fields.take("input") {
            Value::Array(all) if !all.first().is_some_and(Value::is_number) => all,
            one => vec![one],
        };
        let (are_texts, all) = (all.first().is_some_and(Value::is_string), counted("input", all)?);
        let inputs = if are_texts {
            Vec::deserialize(all).map(Self::Texts)
        } else {
            Vec::deserialize(all).map(Self::Tokens)
        };
        inputs.map_err(|_| {
            ApiError::invalid(
                "input",
                "input must be a string, a list of token ids, or a list of either",
            )
        })
    }

    pub fn to_rank(fields: &mut Fields) -> Result<Self, ApiError> {
        let query = fields
            .get("query")?
            .ok_or_else(|| ApiError::invalid("query", "query must be a string"))?;
        let text =
            |mut document: Value| document.get_mut("text").map(Value::take).unwrap_or(document);
        let all =
            Vec::deserialize(fields.take("documents")).unwrap_or_default().into_iter().map(text);
        let documents = Vec::deserialize(counted("documents", all.collect())?);
        let wrong = |_| {
            ApiError::invalid("documents", "a document must be a string, or an object with a text")
        };
        Ok(Self::Pairs { query, documents: documents.map_err(wrong)? })
    }

    pub fn bytes(&self) -> usize {
        let texts = |all: &[String]| all.iter().map(|it| it.len() + TEXT_BYTES).sum::<usize>();
        match self {
            Self::Texts(all) => texts(all),
            Self::Tokens(all) => all.iter().map(|it| size_of_val(&it[..]) + TEXT_BYTES).sum(),
            Self::Pairs { query, documents } => query.len() + texts(documents),
        }
    }
}

fn counted(parameter: &str, all: Vec<Value>) -> Result<Value, ApiError> {
    match all.len() {
        1..=MOST_TEXTS => Ok(all.into()),
        _ => Err(ApiError::invalid(
            parameter,
            format!("{parameter} must list from 1 to {MOST_TEXTS} texts"),
        )),
    }
}

/// The most tokens to keep of a text, if it may be cut.
#[derive(Clone, Copy)]
pub struct Truncation(Option<usize>);

impl Truncation {
    /// By the names of vLLM and of Hugging Face's server.
    pub fn parse(fields: &Fields) -> Result<Self, ApiError> {
        let lacking = [
            ("truncation_side", json!(["right"])),
            ("truncation_direction", json!(["right", "Right"])),
            ("add_special_tokens", json!([true])),
            ("normalize", json!([])),
            ("embd_normalize", json!([])),
            ("use_activation", json!([true])),
            ("raw_scores", json!([false])),
            ("embed_dtype", json!(["float32"])),
            ("endianness", json!(["native", "little"])),
            ("prompt_name", json!([])),
            ("instruction", json!([])),
            ("max_tokens_per_doc", json!([0])),
        ];
        lacking::refuse(fields, lacking)?;
        let tokens = fields.within("truncate_prompt_tokens", -1..=i64::from(u32::MAX))?;
        let whole_context = fields.flag("truncate")?.then_some(usize::MAX);
        Ok(Self(tokens.map(|it| it.try_into().unwrap_or(usize::MAX)).or(whole_context)))
    }
}

pub struct Tokenizing<'a> {
    pub tokenizer: &'a EncoderTokenizer,
    pub encoding: &'a Encoding,
    pub truncation: Truncation,
    /// The tokens and the rows count against it.
    pub claim: &'a Claim,
}

impl From<aotload_text::Error> for ApiError {
    fn from(error: aotload_text::Error) -> Self {
        Self::invalid("input", error.to_string())
    }
}

impl Tokenizing<'_> {
    pub fn all(&self, inputs: &Inputs) -> Result<Vec<Encoded>, ApiError> {
        let limit = self.limit();
        match inputs {
            Inputs::Tokens(all) => self.each("input", all, |tokens| self.given(tokens)),
            Inputs::Texts(all) => self.each("input", all, |text| {
                let words = self.words(&[&*self.encoding.prompt, text].concat(), limit)?;
                Ok(self.tokenizer.join(&words, None, limit)?)
            }),
            Inputs::Pairs { query, documents } => {
                // Which text is cut depends on which is the longer, so the query is read whole.
                let query = self.words(query, usize::MAX)?;
                self.claim.grow(size_of_val(&query[..]))?;
                self.each("documents", documents, |document| {
                    let words = self.words(document, limit.max(query.len()))?;
                    Ok(self.tokenizer.join(&query, Some(&words), limit)?)
                })
            }
        }
    }

    fn limit(&self) -> usize {
        self.encoding.context.min(self.truncation.0.unwrap_or(usize::MAX))
    }

    /// Claims the memory for reading it, and gives that back.
    fn words(&self, text: &str, limit: usize) -> Result<Vec<u32>, ApiError> {
        let mut claimed = 0;
        let will_read = |len: usize| {
            let more = len * EncoderTokenizer::GROWTH - claimed;
            self.claim.grow(more).inspect(|()| claimed += more)
        };
        let outcome = self.tokenizer.words(text, limit, will_read);
        self.claim.shrink(claimed);
        outcome
    }

    /// `encode` also tells whether it has cut the text.
    fn each<T>(
        &self,
        parameter: &str,
        all: &[T],
        encode: impl Fn(&T) -> Result<(Encoded, bool), ApiError>,
    ) -> Result<Vec<Encoded>, ApiError> {
        let Encoding { context, vocabulary, width, .. } = *self.encoding;
        let checked = |(at, one)| {
            let refusal = |problem: String| {
                ApiError::invalid(parameter, format!("{parameter}[{at}] {problem}"))
            };
            let (text, is_cut) = encode(one)?;
            if is_cut && self.truncation.0.is_none() {
                let problem = format!(
                    "takes more than the model's {context} tokens; give truncate: true to cut it"
                );
                return Err(refusal(problem).with_code("context_length_exceeded"));
            } else if let Some(token) = text.tokens.iter().find(|&&it| it as usize >= vocabulary) {
                return Err(refusal(format!(
                    "has the token {token}, and the model has {vocabulary}"
                )));
            } else if text.tokens.is_empty() {
                return Err(refusal("has no tokens".into()));
            }
            self.claim
                .grow(width.saturating_add(2 * text.tokens.len()).saturating_mul(4))
                .map(|()| text)
        };
        all.iter().enumerate().map(checked).collect()
    }

    /// Some clients send the ids of OpenAI's tokenizer, which would give a meaningless embedding.
    fn given(&self, tokens: &[u32]) -> Result<(Encoded, bool), ApiError> {
        let [before, after] = self.tokenizer.frame();
        let Some(inner) =
            tokens.strip_prefix(&before[..]).and_then(|it| it.strip_suffix(&after[..]))
        else {
            let problem = format!(
                "token ids must be the model's own, which start with {before:?} and end with {after:?}"
            );
            let help =
                "send text instead, which LangChain does with check_embedding_ctx_length=False";
            return Err(ApiError::invalid("input", format!("{problem}; {help}")));
        };
        let kept =
            &inner[..inner.len().min(self.limit().saturating_sub(before.len() + after.len()))];
        let tokens = [before, kept, after].concat();
        Ok((Encoded { types: vec![0; tokens.len()], tokens }, kept.len() < inner.len()))
    }
}

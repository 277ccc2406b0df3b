//! A model's `generation_config.json`: how it picks tokens, and where it stops.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Error, Request, Result, Sampling};

#[derive(Debug, Default)]
pub(crate) struct GenerationConfig {
    /// If not, it takes the likeliest token until a request says how to sample.
    samples: bool,
    sampling: Sampling,
    stop_texts: Vec<String>,
    min_length: usize,
    min_new_tokens: usize,
    /// Each is added to the logit of its last token, where the text ends in the others.
    biases: Vec<(Vec<u32>, f32)>,
    forbidden_first: Vec<u32>,
    /// No run of so many tokens may come twice, unless this is 0.
    ngram_size: usize,
    /// A setting that would change the text, and that we cannot honour.
    lacking: Option<&'static str>,
}

#[derive(Deserialize)]
struct File {
    do_sample: Option<bool>,
    top_k: Option<i64>,
    eos_token_id: Option<OneOrMore<i64>>,
    stop_strings: Option<OneOrMore<String>>,
    min_length: Option<usize>,
    min_new_tokens: Option<usize>,
    sequence_bias: Option<Vec<(Vec<u32>, f32)>>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    no_repeat_ngram_size: Option<usize>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

fn listed<T>(given: Option<OneOrMore<T>>) -> Vec<T> {
    match given {
        None => Vec::new(),
        Some(OneOrMore::One(only)) => vec![only],
        Some(OneOrMore::More(all)) => all,
    }
}

impl File {
    fn lacking(&self) -> Option<&'static str> {
        // Each with the value that changes nothing, beside null.
        let always = [
            ("num_beams", json!(1.0)),
            ("penalty_alpha", json!(0.0)),
            ("guidance_scale", json!(1.0)),
            ("encoder_repetition_penalty", json!(1.0)),
            ("encoder_no_repeat_ngram_size", json!(0.0)),
            ("token_healing", json!(false)),
            ("constraints", Value::Null),
            ("force_words_ids", Value::Null),
            ("dola_layers", Value::Null),
            ("exponential_decay_length_penalty", Value::Null),
            ("watermarking_config", Value::Null),
        ];
        let in_sampling = [
            ("typical_p", json!(1.0)),
            ("epsilon_cutoff", json!(0.0)),
            ("eta_cutoff", json!(0.0)),
            ("top_h", Value::Null),
        ];
        let in_sampling = in_sampling.into_iter().filter(|_| self.do_sample == Some(true));
        let is_set = |(name, neutral): &(&str, Value)| {
            let given =
                self.others.get(*name).map(|it| it.as_f64().map_or(it.clone(), Value::from));
            given.is_some_and(|it| !it.is_null() && it != *neutral)
        };
        always.into_iter().chain(in_sampling).find(is_set).map(|(name, _)| name)
    }
}

impl GenerationConfig {
    /// For an artifact that has no such file.
    pub fn torchchats() -> Self {
        let sampling = Sampling { temperature: Some(0.8), top_k: Some(200), ..Sampling::default() };
        Self { samples: true, sampling, ..Self::default() }
    }

    /// With transformers' defaults for what the file leaves out.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let file: File = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        let lacking = file.lacking();
        let top_k = Some(file.top_k.map_or(50, |it| it.try_into().unwrap_or(0)));
        let mut sampling = Sampling { top_k, ..Sampling::default() };
        for (name, value, _) in sampling.numbers() {
            let given = file.others.get(name).unwrap_or(&Value::Null);
            *value = Option::deserialize(given).map_err(|error| format!("{name}: {error}"))?;
        }
        sampling.check().map_err(|error| error.to_string())?;
        // transformers does not let a bad word keep a text from ending.
        let ends = listed(file.eos_token_id);
        let is_end = |word: &Vec<u32>| matches!(word[..], [only] if ends.contains(&only.into()));
        let bad_words = file.bad_words_ids.into_iter().flatten().filter(|it| !is_end(it));
        let suppressed = file.suppress_tokens.into_iter().flatten().map(|it| vec![it]);
        let forbidden = bad_words.chain(suppressed).map(|it| (it, f32::NEG_INFINITY));
        Ok(Self {
            samples: file.do_sample == Some(true),
            sampling,
            stop_texts: listed(file.stop_strings).into_iter().filter(|it| !it.is_empty()).collect(),
            min_length: file.min_length.unwrap_or(0),
            min_new_tokens: file.min_new_tokens.unwrap_or(0),
            biases: file.sequence_bias.into_iter().flatten().chain(forbidden).collect(),
            forbidden_first: file.begin_suppress_tokens.unwrap_or_default(),
            ngram_size: file.no_repeat_ngram_size.unwrap_or(0),
            lacking,
        })
    }

    /// Fills in what a request with so long a prompt leaves to the model.
    pub fn complete(
        &self,
        request: &mut Request,
        prompt_len: usize,
        has_tokenizer: bool,
    ) -> Result<()> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = request.sampling;
        if let Some(setting) =
            self.lacking.filter(|_| temperature.is_none() && request.max_new_tokens > 0)
        {
            return Err(Error::UnsupportedGenerationConfig { setting });
        }
        request.sampling = std::mem::take(&mut request.sampling).or(&self.sampling);
        if !self.samples && top_k.is_none() && [temperature, top_p, min_p] == [None; 3] {
            request.sampling.temperature = Some(0.0);
        }
        if has_tokenizer && !request.ignores_eos {
            request.stop_texts.extend_from_slice(&self.stop_texts);
        }
        // A mask decides where its text ends.
        if request.min_new_tokens == 0 && request.mask.is_none() {
            request.min_new_tokens =
                self.min_new_tokens.max(self.min_length.saturating_sub(prompt_len));
        }
        Ok(())
    }

    /// Adds its biases to the logits that follow `tokens`, which start with the prompt.
    pub fn steer(&self, logits: &mut [f32], tokens: &[u32], prompt_len: usize) {
        let mut add = |sequence: &[u32], bias: f32| {
            if let Some((&last, before)) = sequence.split_last()
                && sequence.len() <= tokens.len()
                && tokens.ends_with(before)
                && let Some(logit) = logits.get_mut(last as usize)
            {
                *logit += bias;
            }
        };
        self.biases.iter().for_each(|(sequence, bias)| add(sequence, *bias));
        let first = self.forbidden_first.chunks(1).filter(|_| tokens.len() == prompt_len);
        let ngrams = (self.ngram_size > 0).then(|| tokens.windows(self.ngram_size));
        first.chain(ngrams.into_iter().flatten()).for_each(|it| add(it, f32::NEG_INFINITY));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn completed(json: &str, sampling: &Sampling) -> Result<Request> {
        let mut request = Request { sampling: sampling.clone(), ..Request::new("") };
        let config = GenerationConfig::parse(json.as_bytes()).unwrap();
        config.complete(&mut request, 3, true).map(|()| request)
    }

    #[test]
    fn a_setting_that_we_lack_is_refused_until_a_request_gives_a_temperature() {
        let (silent, greedy) =
            (&Sampling::default(), &Sampling { temperature: Some(0.0), ..Sampling::default() });
        for (json, name) in [
            (r#"{"num_beams": 4}"#, "num_beams"),
            (r#"{"do_sample": true, "typical_p": 0.5}"#, "typical_p"),
        ] {
            assert!(completed(json, silent).err().unwrap().to_string().contains(name));
            assert!(completed(json, greedy).is_ok());
        }
        assert!(completed(r#"{"num_beams": 1, "typical_p": 0.5, "top_h": null}"#, silent).is_ok());
    }

    #[test]
    fn a_model_samples_as_in_transformers_until_it_is_told_otherwise() {
        let settled = |json: &str, asked: &Sampling| {
            let sampling = completed(json, asked).unwrap().sampling;
            (sampling.temperature, sampling.top_k, sampling.top_p)
        };
        let (silent, qwen) =
            (&Sampling::default(), r#"{"do_sample": true, "temperature": 0.6, "top_k": 20}"#);
        assert_eq!(settled(qwen, silent), (Some(0.6), Some(20), None));
        assert_eq!(settled(r#"{"temperature": 0.6}"#, silent), (Some(0.0), Some(50), None));
        let asked = &Sampling { top_p: Some(0.5), ..Sampling::default() };
        assert_eq!(settled(qwen, asked), (Some(0.6), Some(20), Some(0.5)));
        assert_eq!(settled("{}", asked), (None, Some(50), Some(0.5)));
        assert!(GenerationConfig::parse(br#"{"top_p": 7}"#).unwrap_err().contains("top_p"));
    }
}

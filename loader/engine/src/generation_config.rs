//! How a model samples where a request is silent.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Sampling;

/// A model's own way to sample.
#[derive(Clone, Debug)]
pub(crate) struct UsualSampling {
    /// If not, it takes the likeliest token until a request says how to sample.
    pub samples: bool,
    pub settings: Sampling,
}

#[derive(Deserialize)]
struct File {
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Settings that change transformers' text and that we lack, each with the value that does not.
fn lacking() -> [(&'static str, Value); 7] {
    [
        ("num_beams", json!(1.0)),
        ("no_repeat_ngram_size", json!(0.0)),
        ("typical_p", json!(1.0)),
        ("epsilon_cutoff", json!(0.0)),
        ("eta_cutoff", json!(0.0)),
        ("bad_words_ids", json!([])),
        ("suppress_tokens", json!([])),
    ]
}

impl UsualSampling {
    /// For files that are not of format 2.
    pub fn torchchats() -> Self {
        let settings = Sampling { temperature: Some(0.8), top_k: Some(200), ..Sampling::default() };
        Self { samples: true, settings }
    }

    /// Of a `generation_config.json`, with transformers' defaults for what it leaves out.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let file: File = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        for (name, neutral) in lacking() {
            let given = file.others.get(name).map(|it| it.as_f64().map_or(it.clone(), Value::from));
            if given.is_some_and(|it| !it.is_null() && it != neutral) {
                log::warn!("the model's generation_config.json sets {name}, which is ignored");
            }
        }
        let settings = Sampling {
            temperature: file.temperature,
            top_k: Some(file.top_k.map_or(50, |it| it.try_into().unwrap_or(0))),
            top_p: file.top_p,
            min_p: file.min_p,
            repetition_penalty: file.repetition_penalty,
            ..Sampling::default()
        };
        settings.check().map_err(|error| error.to_string())?;
        Ok(Self { samples: file.do_sample == Some(true), settings })
    }

    pub fn complete(&self, asked: &Sampling) -> Sampling {
        let Sampling { temperature, top_k, top_p, min_p, .. } = *asked;
        let mut sampling = asked.clone().or(&self.settings);
        if !self.samples && top_k.is_none() && [temperature, top_p, min_p] == [None; 3] {
            sampling.temperature = Some(0.0);
        }
        sampling
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_samples_as_in_transformers_until_it_is_told_otherwise() {
        let settled = |json: &str, asked: &Sampling| {
            let sampling = UsualSampling::parse(json.as_bytes()).unwrap().complete(asked);
            (sampling.temperature, sampling.top_k, sampling.top_p)
        };
        let (silent, qwen) =
            (&Sampling::default(), r#"{"do_sample": true, "temperature": 0.6, "top_k": 20}"#);
        assert_eq!(settled(qwen, silent), (Some(0.6), Some(20), None));
        assert_eq!(settled(r#"{"temperature": 0.6}"#, silent), (Some(0.0), Some(50), None));
        let asked = &Sampling { top_p: Some(0.5), ..Sampling::default() };
        assert_eq!(settled(qwen, asked), (Some(0.6), Some(20), Some(0.5)));
        assert_eq!(settled("{}", asked), (None, Some(50), Some(0.5)));
        assert!(UsualSampling::parse(br#"{"top_p": 7}"#).unwrap_err().contains("top_p"));
    }
}

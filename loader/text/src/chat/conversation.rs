//! The messages so far, of which the oldest give way when the context is full.

use crate::{Error, Message, Result, Role};

/// A user's questions and a model's answers.
pub struct Conversation {
    system: Option<Message>,
    /// The user's and the assistant's, in turn.
    turns: Vec<Message>,
    context: usize,
}

impl Conversation {
    /// `context` is the most tokens that the model can hold.
    pub fn new(system: Option<String>, context: usize) -> Self {
        let system = system.map(|content| Message::new(Role::System, content));
        Self { system, turns: Vec::new(), context }
    }

    /// Drops all but the system prompt.
    pub fn forget(&mut self) {
        self.turns.clear();
    }

    /// The prompt for an answer to `question`, and how many exchanges were dropped to make room.
    /// After an error, nothing has changed.
    pub fn prompt_for(
        &mut self,
        question: &str,
        encode: impl Fn(&[Message]) -> Result<Vec<u32>>,
    ) -> Result<(Vec<u32>, usize)> {
        let question = Message::new(Role::User, question);
        let without = |dropped: usize| {
            let kept = self.system.iter().chain(&self.turns[2 * dropped..]).chain([&question]);
            encode(&Vec::from_iter(kept.cloned()))
        };
        let (mut dropped, context) = (0, self.context);
        let mut prompt = loop {
            match without(dropped) {
                Err(Error::FarTooLong { .. }) if 2 * dropped < self.turns.len() => dropped += 1,
                outcome => break outcome?,
            }
        };
        // Dropping anything means reading the rest again, so room is made for several turns.
        if prompt.len() > context - (context / 4).min(512) {
            while prompt.len() > context / 2 && 2 * dropped < self.turns.len() {
                dropped += 1;
                prompt = without(dropped)?;
            }
        }
        if prompt.len() >= context {
            return Err(Error::MessageTooLong { len: prompt.len(), context });
        }
        self.turns.drain(..2 * dropped);
        Ok((prompt, dropped))
    }

    /// Adds an exchange.
    pub fn record(&mut self, question: String, answer: String) {
        let pair = [(Role::User, question), (Role::Assistant, answer)];
        self.turns.extend(pair.map(|(role, content)| Message::new(role, content)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(conversation: &mut Conversation, question: &str) -> Result<(String, usize)> {
        let letters = |all: &[Message]| {
            Ok(all.iter().flat_map(|it| it.content().unwrap().chars().map(u32::from)).collect())
        };
        let (prompt, dropped) = conversation.prompt_for(question, letters)?;
        conversation.record(question.into(), question.to_uppercase());
        Ok((prompt.into_iter().filter_map(char::from_u32).collect(), dropped))
    }

    #[test]
    fn the_oldest_exchanges_go_and_the_system_prompt_stays() {
        let conversation = &mut Conversation::new(Some("s".into()), 16);
        for question in ["aa", "bb"] {
            ask(conversation, question).unwrap();
        }
        assert!(ask(conversation, &"x".repeat(15)).is_err());
        assert_eq!(ask(conversation, "cc").unwrap(), ("saaAAbbBBcc".into(), 0));
        assert_eq!(ask(conversation, "dd").unwrap(), ("sccCCdd".into(), 2));
    }
}

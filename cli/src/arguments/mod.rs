//! The flags that several commands share.

pub mod artifact;
pub mod checks;
pub mod language;
pub mod loading;
pub mod profile;
pub mod prompt;
pub mod sampling;
pub mod template;

//! Makes a package of a checkpoint: finds it, finds a Python, runs the exporter and caches the result.

pub mod cache_folder;
pub mod checkpoint;
pub mod exporter;
pub mod hub;
pub mod model_cache;
pub mod python;

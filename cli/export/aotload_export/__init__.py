"""Exports Llama-architecture models from Hugging Face as AOTInductor artifacts."""

"""Exports language models from Hugging Face as AOTInductor packages."""

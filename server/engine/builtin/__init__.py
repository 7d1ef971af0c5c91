"""Continuous batching over stock transformers models."""

"""Smaller files from a model: the type mixes, and the writing."""

"""Fitting quantized weights to what a model computes on some tokens, one layer at a time."""

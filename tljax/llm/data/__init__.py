"""Training data: records of every form, as tokens and masks."""

"""The language model as a pure function. It knows no files, text or families. Start at forward.py."""

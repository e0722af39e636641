"""The ways to compute attention. `passes.py` chooses among them for each platform."""

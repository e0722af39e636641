"""Speed and memory beside peers. Run with scripts/bench."""

"""The compiled CPU library: faster lowerings of ops that also run without it."""

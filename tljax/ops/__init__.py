"""Pure tensor functions, each with its gradient rule."""

"""A folder that transformers saved, seen as the GGUF that llama.cpp would convert it to."""

"""GGUF models on the user's own build of llama.cpp, through a llama-server that the worker starts."""

"""The ExLlamaV2 0.3.2 adapter."""

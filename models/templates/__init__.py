"""Turning a conversation into the text that a model expects."""

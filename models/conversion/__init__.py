"""Writing a model in another format, and the cache of what was written."""

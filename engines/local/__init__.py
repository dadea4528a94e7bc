"""What a worker does with a model that it loads itself."""

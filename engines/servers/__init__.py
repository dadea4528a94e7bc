"""A server that is already running, as an engine."""

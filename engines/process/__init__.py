"""The worker process, and the parent's end of it."""

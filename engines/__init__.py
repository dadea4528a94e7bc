"""What makes tokens: the worker process, its protocol and the engines it hosts."""

"""Speculative decoding for the engines that run in the worker."""

"""Registers the toy engine in every process that has this folder on its path, the worker included."""

from gputop_llm.core.engines import EngineSpec, register

register(EngineSpec("toy", "Toy Engine", "toy_engine:ToyPlugin", formats=("GGUF",)))

"""The llama.cpp adapter, over the C bindings of llama-cpp-python."""

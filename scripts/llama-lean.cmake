# llama-cpp-python forces llama.cpp's "common" library on, though its bindings never load it.
# A plain variable hides that cache entry and takes the library out of the build.
set(LLAMA_BUILD_COMMON OFF)

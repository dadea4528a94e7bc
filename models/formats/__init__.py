"""Reading GGUF and safetensors headers into a model's shape."""

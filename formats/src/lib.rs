//! Model files: GGUF, safetensors, weight blocks and the Hadamard contract.

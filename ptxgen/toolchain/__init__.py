"""Finding and calling NVIDIA's ptxas and nvdisasm, and reading what they make."""

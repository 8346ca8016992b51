"""The kernels of a language model. `docs/llm-kernels.md` describes them."""

"""The operations of a language model."""

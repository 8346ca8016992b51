"""A mixture of experts: the public operation, and the launches that it comes to."""

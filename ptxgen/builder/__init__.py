"""`@kernel` and the typed builder that its function is given."""

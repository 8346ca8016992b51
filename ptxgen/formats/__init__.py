"""Number formats and quantisation schemes."""

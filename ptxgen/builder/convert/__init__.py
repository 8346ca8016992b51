"""`k.convert`: between any two float formats on any target, by `cvt` where it exists and else in software."""

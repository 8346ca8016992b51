"""The host code of matrix products: operands, then a problem, its candidates, the choice among them and a launch."""

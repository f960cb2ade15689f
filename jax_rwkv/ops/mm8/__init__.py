"""Products with a matrix of uint8 weights."""

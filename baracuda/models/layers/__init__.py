"""The blocks that families make their layers of."""

"""Attention over paged keys and values, in floats or in integers."""

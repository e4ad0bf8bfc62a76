"""Runs inside vLLM. Only `scheduler` and `zeroing` import it, so the rest can be tested without it."""

"""Runs inside vLLM. The modules that decide import none of it, so they can be tested without it."""

"""The embedded backend for chat and completions."""

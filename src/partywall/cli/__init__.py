"""The commands. Each reads its flags, calls one thing, and prints."""

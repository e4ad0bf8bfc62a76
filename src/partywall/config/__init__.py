"""Settings: their schema, and how flags, the environment and the file combine."""

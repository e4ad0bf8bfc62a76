"""The embedded backend: runs models on the CPU of this process."""

"""The commands, and the only code that wires the other packages together."""

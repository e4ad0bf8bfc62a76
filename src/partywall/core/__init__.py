"""Values and rules that every route and backend shares. Nothing here does I/O."""

"""Black-box checks of an OpenAI-compatible endpoint. Nothing here imports the server."""

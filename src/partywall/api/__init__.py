"""HTTP: wire models, routes, streaming, and errors as statuses."""

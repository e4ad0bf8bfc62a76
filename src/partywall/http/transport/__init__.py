"""What all protocols share: ports, limits, bodies, fields, event streams, routing and OpenAPI."""

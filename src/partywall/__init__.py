"""An inference server for many tenants. docs/api.md lists the public surface."""

"""The admin port: the API that manages tenants, the metrics, and one page."""

"""Backends for services that take messages, and whose one account all tenants share."""

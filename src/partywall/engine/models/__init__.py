"""The networks: their settings, their weights and their forward passes."""

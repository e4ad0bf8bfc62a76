"""The fields and shapes that several protocols have."""

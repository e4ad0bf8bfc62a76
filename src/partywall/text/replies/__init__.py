"""Reads a chat reply, in any format that `text/formats` describes."""

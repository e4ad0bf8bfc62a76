"""Measures partywall beside its peers; see README.md."""

"""Encoders: embeddings, classifiers, cross-encoders and late interaction."""

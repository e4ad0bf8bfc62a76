"""Routes for embeddings, classes, scores and reranking."""

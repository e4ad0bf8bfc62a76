"""The backend that runs a model on replicas of vLLM, SGLang or llama.cpp, and trusts none until verified."""

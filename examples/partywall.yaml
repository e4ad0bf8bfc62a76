# What `make serve` runs.
models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    shared_prefixes:
      - file: support-prompt.txt
        role: system
  - source: sentence-transformers/all-MiniLM-L6-v2
  - source: cross-encoder/ms-marco-MiniLM-L6-v2

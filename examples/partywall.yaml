# What `make serve` runs. int16 is much faster than no `quantize`, and nearly as exact: see docs/quantization.md.
models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    quantize: int16
    shared_prefixes:
      - file: support-prompt.txt
        role: system
  - source: sentence-transformers/all-MiniLM-L6-v2
    quantize: int16
  - source: cross-encoder/ms-marco-MiniLM-L6-v2
    quantize: int16

# What `make serve` runs.
models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    shared_prefixes:
      - file: support-prompt.txt
        role: system

# The gateway and both replicas read this file, so they agree on the model and its shared prefixes.
models:
  - name: chat
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    max_model_len: 8192
    pinned_tokens: 8192 # room for the prefixes below, and for those of `partywall prefix add`
    shared_prefixes:
      - file: system-prompt.txt # every tenant can read this text
        role: system
    upstream:
      kind: vllm
      urls: [http://vllm-0:8000, http://vllm-1:8000]
      api_key_env: REPLICA_KEY
      prefix_secret_env: PREFIX_SECRET

# A gateway in front of two vLLM replicas, each on its own GPU. See docs/deployment.md.
# To try the promises on a GPU before its replica is up:
#   docker compose run --build --rm vllm-0 --config /etc/partywall/partywall.yaml --check
name: partywall

x-replica: &replica
  build: {context: .., target: vllm}
  command: [--config, /etc/partywall/partywall.yaml, --, --host, 0.0.0.0, --port, "8000"]
  environment:
    VLLM_API_KEY: ${REPLICA_KEY:?set it in deploy/.env}
    PREFIX_SECRET: ${PREFIX_SECRET:?set it in deploy/.env}
    VLLM_NO_USAGE_STATS: "1"
    HF_TOKEN:
  volumes:
    - ./config:/etc/partywall:ro
    - models:/root/.cache/huggingface
  # No published port: a replica believes any salt, so only the gateway may reach it.
  networks: [replicas]
  shm_size: 8gb
  init: true
  restart: unless-stopped
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    start_period: 30m

services:
  gateway:
    build: {context: .., target: gateway}
    environment:
      PARTYWALL_CONFIG: /etc/partywall/partywall.yaml
      PARTYWALL_DATABASE_URL: postgresql://partywall:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/partywall
      PARTYWALL_VALKEY_URL: redis://:${VALKEY_PASSWORD:?set it in deploy/.env}@valkey:6379/0
      REPLICA_KEY: ${REPLICA_KEY}
      PREFIX_SECRET: ${PREFIX_SECRET}
      HF_TOKEN:
    volumes:
      - ./config:/etc/partywall:ro
      - gateway:/data
    ports: ["127.0.0.1:8000:8000"] # keys travel in the clear, so put a TLS proxy in front
    networks: [replicas, stores]
    cap_drop: [ALL]
    stop_grace_period: 30s # longer than drain_timeout
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      valkey: {condition: service_healthy}
      vllm-0: {condition: service_healthy}
      vllm-1: {condition: service_healthy}

  vllm-0:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  vllm-1:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: partywall
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [stores]
    restart: unless-stopped
    healthcheck:
      # Over TCP, since the image's set-up phase answers on the socket before the database exists.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, partywall]
      interval: 5s

  valkey:
    image: valkey/valkey:8
    command: [valkey-server, --save, "", --requirepass, "${VALKEY_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD}
    networks: [stores]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep PONG]
      interval: 5s

networks:
  replicas:
  stores: {internal: true}

volumes:
  gateway:
  models:
  postgres:

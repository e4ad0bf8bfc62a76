# docker build .                  the gateway, with the embedded engine
# docker build --target vllm .    vLLM's own GPU image, with the plug-in

FROM python:3.11-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

# The newest release that the plug-in was tested with.
FROM vllm/vllm-openai:v0.36.0 AS vllm
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    uv pip install --system --no-cache /wheel/*.whl
ENTRYPOINT ["partywall", "vllm"]

FROM python:3.11-slim AS gateway
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[otel,postgres,valkey]" \
    && useradd --uid 10001 --user-group --create-home --home-dir /data partywall
# The store, the downloaded models and the compiled kernels all live in /data.
ENV HOME=/data PARTYWALL_DATA_DIR=/data/store PARTYWALL_HOST=0.0.0.0
VOLUME /data
WORKDIR /data
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["partywall"]
CMD ["serve"]

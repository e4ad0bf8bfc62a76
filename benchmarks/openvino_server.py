"""Serves OpenVINO GenAI's continuous batching, with only what the workloads need of `/v1/completions`.

python benchmarks/openvino_server.py EXPORTED_FOLDER PORT

It runs in the peer's own environment, so it imports nothing of partywall's.
"""

import asyncio
import sys
import threading
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from aiohttp import web

Job = tuple[list[int], int, Future[int]]


def generate(folder: str, jobs: SimpleQueue[Job]) -> None:
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = 1  # GB
    scheduling.enable_prefix_caching = False
    scheduling.max_num_batched_tokens = 1024
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU")
    numbers = count()
    running: dict[Future[int], Any] = {}
    while True:
        while not running or not jobs.empty():
            prompt, tokens, done = jobs.get()
            settings = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
            running[done] = pipeline.add_request(next(numbers), openvino.Tensor(np.array([prompt])), settings)
        pipeline.step()
        for done, handle in list(running.items()):
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                done.set_result(len(running.pop(done).read_all()[0].generated_ids))


def main() -> None:
    folder, port = sys.argv[1:]
    jobs: SimpleQueue[Job] = SimpleQueue()
    threading.Thread(target=generate, args=(folder, jobs), daemon=True).start()

    async def complete(request: web.Request) -> web.Response:
        body, done = await request.json(), Future[int]()
        jobs.put((body["prompt"], body["max_tokens"], done))
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": await asyncio.wrap_future(done)}
        return web.json_response({"usage": usage})

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    web.run_app(app, host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main()

"""What `serve` prints once it is ready."""

import json
import shlex
from collections.abc import Iterator, Set

from partywall.config.server import DEFAULT_DATA_DIR
from partywall.core.backend import PROMISES
from partywall.core.money import plain
from partywall.server import Server, Started
from partywall.serving.catalog import HostedChat, HostedEmbedder, ServedGenerator, ServedModel
from partywall.serving.prefixes.keeper import PrefixKeeper
from partywall.text.formats import name_of
from partywall.text.template import ChatTemplate


def announce(server: Server, started: Started) -> None:
    config, new_keys = server.config, started.new_keys
    url = _url(config.host, started.port)
    add_key = "partywall key add"
    if config.data_dir != DEFAULT_DATA_DIR and not config.database_url:  # or it would make a second store
        add_key += f" --data-dir {shlex.quote(str(config.data_dir))}"
    lines = [line for model in server.catalog for line in _describe(model, server)]
    if disk := config.disk_cache:
        lines += [f"Embedded decoders keep up to {disk.size.human_readable()} of pages in {disk.path}"]
    if new_keys:
        lines += ["", "Made two tenants. Their keys are shown only now:"]
        lines += [f"  {name:<8}{key}" for name, key in new_keys.items()]
        lines += ["", "Try it:", _curl(url, next(iter(server.catalog)), next(iter(new_keys.values())))]
    else:
        lines += ["", f"For a new key, run: {add_key} TENANT"]
    admin = f"Admin on {_url(config.admin_host, started.admin_port)} (for its key, run: {add_key} --admin)"
    print(*lines, "", admin, f"Ready on {url}", sep="\n", flush=True)


def _url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _describe(model: ServedModel, server: Server) -> Iterator[str]:
    yield f"{model.name}: {model.task}, {model.limit} tokens, on {model.config.runs_on}" + (
        f", in {quantize}" if (quantize := model.config.quantize) else ""
    )
    for verb, held in (("keeps", True), ("does not keep", False)):
        if promises := [
            f"{key} {name}" for key, name in PROMISES.items() if (key in model.backend.promises) == held
        ]:
            yield f"  {verb} {', '.join(promises)}"
    if price := model.config.rates:
        rates = ", ".join(f"{plain(rate)} {name}" for name, rate in price._asdict().items())
        yield f"  a million tokens cost {rates}"
    if isinstance(model, ServedGenerator) and model.template:
        yield f"  {_replies(model.template)}"
    if isinstance(model, HostedChat | HostedEmbedder):
        yield from (f"  {line}" for line in model.backend.describe())
    if keeper := server.upkeep.keepers().get(model.name):
        yield from _prefixes(keeper, server.tenancy.directory.tenants.keys())


def _replies(template: ChatTemplate) -> str:
    used, found = template.reply_format, template.found_format
    if found and found is not used:
        return f"warning: replies are read as {name_of(used)}, though its template shows {name_of(found)}"
    if found or template.named_format:
        return f"replies are read as {name_of(used)}"
    return (
        "warning: its replies are in a format that can't be read, so tool_choice auto is refused and its "
        "control tokens are spelled out in content. If a known format fits, name it in reply_format"
    )


def _prefixes(keeper: PrefixKeeper, tenants: Set[str]) -> Iterator[str]:
    reports = keeper.reports()
    for index, declared in enumerate(keeper.declared):  # the config file's come first
        title, report = (
            f"  shared prefix {declared.name if declared.revision else index}",
            reports[declared.name],
        )
        if report.problem:
            yield f"{title}: not loaded, as {report.problem}"
            continue
        if report.shared is None:
            extent = "an uncounted number of"
        else:
            extent = str(report.shared) + (
                "" if keeper.ruler.model.config.provider else f" of its {report.tokens}"
            )
        audience = keeper.readers(declared)
        readers = "all tenants" if audience is None else ", ".join(audience)
        yield f"{title}: {extent} tokens are shared with {readers}"
        if unknown := [name for name in audience or () if name not in tenants]:
            yield f"    warning: there is no tenant named {', '.join(unknown)}"


def _curl(url: str, model: ServedModel, key: str) -> str:
    body: dict[str, object]
    if model.task in ("embed", "classify"):
        path = "/v1/embeddings" if model.task == "embed" else "/classify"
        body = {"input": "A party wall is shared by two houses."}
    elif model.task != "generate":
        path, body = (
            "/v1/rerank",
            {"query": "Who shares a wall?", "documents": ["Fish swim.", "Neighbours do."]},
        )
    elif not isinstance(model, ServedGenerator) or model.template:
        path, body = (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32},
        )
    else:
        path, body = "/v1/completions", {"prompt": "Once upon a time", "max_tokens": 32}
    return (
        f"  curl {url}{path} \\\n"
        f"    -H 'Authorization: Bearer {key}' -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps({'model': model.name, **body}))}"
    )

"""What the tests of shared prefixes send. The tiny model has one token for each byte."""

import json
import secrets

from tests.support.commands import command

ROOM = 320
IN_FILE = "The config file declares this text, of three pages."
DATED = "You answer questions about walls.\nToday is 2030-05-01. Keep every answer short, and be kind."


def text(letter, size=64):
    return f"{letter}-secret ".ljust(size, letter)


def add(folder, where, name, content, *flags, model="m"):
    (folder / "prefix.txt").write_text(content)
    return command("prefix", "add", name, "--model", model, "--file", folder / "prefix.txt", *flags, *where)


def listed(where):
    return {row["name"]: row for row in json.loads(command("prefix", "list", "--json", *where).out)}


def cached(server, prompt, tenant="acme", model="m"):
    """In a new scope, so that only shared pages can hit."""
    reply = server.ask(tenant, model=model, prompt=f"{prompt} And more.", cache_salt=secrets.token_hex())
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def stored_bytes(data_dir):
    return b"".join(file.read_bytes() for file in data_dir.glob("partywall.db*"))

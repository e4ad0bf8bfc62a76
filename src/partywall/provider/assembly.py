"""Puts together the backend of a model that has a `provider`."""

from collections.abc import Callable

from partywall.config.models import ModelConfig
from partywall.config.provider import ProviderConfig
from partywall.core.admission import DEFAULT_MAX_QUEUE, Capacity
from partywall.link import Link, read_api_key
from partywall.provider.account import Account
from partywall.provider.anthropic import Anthropic
from partywall.provider.api import Api
from partywall.provider.backend import HostedChats, HostedEmbeddings
from partywall.provider.chat import ChatSender
from partywall.provider.clearance import Clearance
from partywall.provider.openai import OpenAi
from partywall.provider.probe import Prober
from partywall.tenancy.store import Store

KEEP_ALIVE = 30.0  # a new connection to a distant host costs a TLS handshake

_APIS: dict[str, Callable[[ProviderConfig], Api]] = {"openai": OpenAi, "anthropic": lambda _: Anthropic()}


def open_provider(
    model: ModelConfig, store: Store, alert: Callable[[str, str], None]
) -> HostedChats | HostedEmbeddings:
    config, window = model.provider, model.max_model_len
    if config is None or window is None:
        raise ValueError(f"{model.name} has no provider")
    api, api_key = _APIS[config.api](config), read_api_key(config.api_key_env)
    # The account makes all retries, so that it can count them and keep a probe from hitting itself.
    link = Link(config.url, api.headers(api_key), config.read_timeout, keep_alive=KEEP_ALIVE, resends=False)
    account = Account(
        link,
        window=window,
        concurrency=config.concurrency,
        max_queue=model.max_queue or DEFAULT_MAX_QUEUE,
        alert=alert,
    )
    sender = ChatSender(config, api, account) if config.task == "generate" else None
    prober = Prober(config, account, sender)
    clearance = Clearance(
        config, api_key=api_key, window=window, prober=prober, account=account, store=store, alert=alert
    )
    if sender:
        return HostedChats(sender, Capacity(window), clearance, prober)
    return HostedEmbeddings(config, Capacity(window), account, clearance)

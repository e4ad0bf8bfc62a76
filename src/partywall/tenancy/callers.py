"""Whom a request's credential stands for."""

from dataclasses import dataclass, replace

from partywall.core.scope import EndUser, Narrowing, Scope, TenantPolicy, derive_scope
from partywall.tenancy.keys import Key
from partywall.tenancy.tenants import Tenant

TOKEN_KEY_ID = "oidc"  # in records and logs, which name no end user


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """A tenant by one of its keys, or one of its end users by a token."""

    tenant: Tenant
    epoch: int
    key: Key | None = None
    user: EndUser | None = None

    @property
    def policy(self) -> TenantPolicy:
        return self.tenant.policy

    @property
    def key_id(self) -> str:
        return self.key.id if self.key else TOKEN_KEY_ID

    def may_use(self, model_name: str) -> bool:
        allowed = self.tenant.settings.models
        return allowed is None or model_name in allowed

    def scope(self, model: str, narrowing: Narrowing) -> Scope:
        """`model` names the model and its revision."""
        return derive_scope(
            self.policy,
            self.tenant.secret,
            epoch=self.epoch,
            model=model,
            narrowing=narrowing,
            user=self.user,
        )

    def as_sender(self, narrowing: Narrowing) -> Narrowing:
        """For the probe monitor. A token's user can't pass for another, or for many."""
        return replace(narrowing, user=self.user.name, safety_identifier=None) if self.user else narrowing

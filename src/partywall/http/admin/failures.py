"""Failures as an operator is told them, who may know more of the cause than a tenant."""

from partywall.core.errors import InvalidRequest, PartywallError, SetupError, Unavailable
from partywall.http.transport.errors import presentable, status_of
from partywall.tenancy.database import StoreUnavailable
from partywall.tenancy.store import Conflict


def as_shown(error: Exception) -> PartywallError:
    if isinstance(error, StoreUnavailable):
        return Unavailable(str(error), code=error.code)
    if isinstance(error, SetupError):  # as when a config file is wrong
        return InvalidRequest(str(error), code=error.code)
    return presentable(error)


def status_for_operators(error: PartywallError) -> int:
    return 409 if isinstance(error, Conflict) else status_of(error)

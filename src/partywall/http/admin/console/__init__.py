"""The console: pages and forms that the server renders, with no script and no outside asset."""

from partywall.http.admin.console.app import Console, is_console

__all__ = ["Console", "is_console"]

"""Transactions on SQLite or PostgreSQL, with their failures put into an operator's words."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson
from sqlalchemy import (
    JSON,
    URL,
    ColumnElement,
    Connection,
    Engine,
    Row,
    Table,
    cast,
    column,
    create_engine,
    event,
    exc,
    func,
    inspect,
    literal,
    make_url,
)
from sqlalchemy.dialects import postgresql, sqlite

from partywall.core.errors import SetupError
from partywall.tenancy.schema import ADDITIONS_HEAD, HEAD

FILE_NAME = "partywall.db"
TIMEOUT = 5  # seconds to wait for a lock or a connection
STALL_SECONDS = 3  # for which a frozen process keeps PostgreSQL's locks. Less than others wait for them

_CHECKPOINT_ATTEMPTS = 20
_MIGRATION_LOCK = int.from_bytes(b"partywal")
# By the table that holds a history's version: the folder of its migrations, and the last of them.
_HISTORIES = {"alembic_version": ("versions", HEAD), "alembic_additions": ("additions", ADDITIONS_HEAD)}


class StoreUnavailable(SetupError):
    """A read or a write failed."""

    code = "store_unavailable"


class Database:
    """Safe to use from several threads and processes. Every call blocks."""

    def __init__(self, data_dir: Path, url: str | None, *, may_create: bool = True) -> None:
        self.is_sqlite = url is None
        if self.is_sqlite and not (may_create or os.path.lexists(data_dir / FILE_NAME)):
            raise _no_store(f"{data_dir}: name the server's with --data-dir or --config")
        self._engine = _sqlite(data_dir) if url is None else _postgresql(url)
        self._files: _OpenFiles | None = None
        self.location = str(data_dir / FILE_NAME) if url is None else _without_credentials(self._engine.url)
        try:
            self._migrate(may_create)
            if self.is_sqlite:
                with self._explained():
                    self._files = _OpenFiles(self._engine)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._files:
            self._files.close()
        self._engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._explained(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that is on disk when the block ends."""
        with self._explained(), self._engine.begin() as connection:
            if self.is_sqlite:
                # A transaction that reads first and asks for the lock later fails without waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                _allow_stalls(connection, STALL_SECONDS)
            yield connection

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An INSERT that can say what to do on a conflict."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def each(self, items: Sequence[Any]) -> ColumnElement[Any]:
        """The items as a column of JSON values, so that one statement can write them all.

        A statement for each would give up the GIL each time, and wait for a busy event loop to return it.
        """
        text = literal(orjson.dumps(items).decode())
        rows = func.json_each(text) if self.is_sqlite else func.json_array_elements(cast(text, JSON))
        return rows.table_valued(column("value", JSON)).c.value

    def now(self, connection: Connection) -> float:
        """One clock for all the processes that share the store, whose own may disagree."""
        if self.is_sqlite:
            return time.time()
        return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())

    def scrub(self, table: Table) -> bool:
        """Remove the old versions of a small table's rows from the store's files. False if it can't."""
        if not self.is_sqlite:
            return False
        # secure_delete can miss a copy left by moving a row between pages, but zeroes a freed page whole.
        with self.write() as connection:
            rows = [as_dict(row) for row in connection.execute(table.select())]
            connection.execute(table.delete())
            if rows:
                connection.execute(table.insert(), rows)
        for _ in range(_CHECKPOINT_ATTEMPTS):
            if self._checkpoint():
                return True
            time.sleep(0.1)
        return False

    def _checkpoint(self) -> bool:
        """It would wait for every reader with the write lock held, so it is told not to wait."""
        with self.read() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout = 0")
            try:
                return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {TIMEOUT * 1000}")

    def _migrate(self, may_create: bool) -> None:
        with self.read() as connection:
            versions = {table: _version(connection, table) for table in _HISTORIES}
        if not (versions["alembic_version"] or may_create):
            raise _no_store(self.location)
        if versions["alembic_version"] > HEAD:
            raise SetupError(f"the store {self.location} was written by a newer partywall; upgrade this one")
        behind = {table: folder for table, (folder, head) in _HISTORIES.items() if versions[table] < head}
        if not behind:
            return
        from alembic import command, config  # slow to import, and rarely needed

        with self.write() as connection:
            if not self.is_sqlite:
                _allow_stalls(connection, 60)
                connection.exec_driver_sql("SET LOCAL lock_timeout = '60s'")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            for table, folder in behind.items():
                scripts = config.Config(attributes={"connection": connection, "version_table": table})
                scripts.set_main_option("script_location", "partywall.tenancy:migrations")
                scripts.set_main_option("path_separator", "newline")
                scripts.set_main_option("version_locations", f"partywall.tenancy:migrations/{folder}")
                command.upgrade(scripts, "head")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        if self._files and not self._files.are_in_place:
            raise StoreUnavailable(
                f"the store {self.location} was deleted, moved or replaced; put it back, or restart"
            )
        try:
            yield
        except exc.DBAPIError as error:
            raise StoreUnavailable(f"the store {self.location} {_explain(error.orig)}") from None
        except exc.TimeoutError:
            raise StoreUnavailable(f"the store {self.location} has no free connection; try again") from None


class _OpenFiles:
    """SQLite goes on using files that were deleted, where no command can reach them and no write lasts."""

    def __init__(self, engine: Engine) -> None:
        self._connection = engine.connect()  # the write-ahead log lasts for as long as one is open
        self._connection.exec_driver_sql("PRAGMA schema_version").all()
        self._paths = [f"{engine.url.database}{suffix}" for suffix in ("", "-wal", "-shm")]
        self._inodes = self._inodes_now()

    @property
    def are_in_place(self) -> bool:
        return self._inodes_now() == self._inodes

    def close(self) -> None:
        self._connection.close()

    def _inodes_now(self) -> list[int] | None:
        try:
            return [Path(path).stat().st_ino for path in self._paths]
        except OSError:
            return None


def _allow_stalls(connection: Connection, seconds: float) -> None:
    connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{seconds}s'")


def _no_store(where: str) -> SetupError:
    return SetupError(f"there is no store in {where}. `partywall serve` and `partywall tenant add` make one")


def as_dict(row: Row[Any]) -> dict[str, Any]:
    """SQLAlchemy's names are a subclass of str, which orjson refuses."""
    return {str(name): value for name, value in row._asdict().items()}


def _version(connection: Connection, table: str) -> str:
    """Empty for a history that has not begun."""
    if not inspect(connection).has_table(table):
        return ""
    return connection.exec_driver_sql(f"SELECT version_num FROM {table}").scalar() or ""


def _explain(error: BaseException | None) -> str:
    cause = str(error).partition("\n")[0]
    if "is locked" in cause or "lock timeout" in cause:
        return "is locked by another process; end that process's transaction and try again"
    if "disk is full" in cause or "No space left" in cause:
        return "is on a full disk; free some space and try again"
    if "disk I/O error" in cause:
        return "can't be written: the disk is full or failing; free some space and try again"
    if "not a database" in cause or "malformed" in cause:
        return "is damaged; restore it from a backup"
    return f"can't be used: {cause}"


def _sqlite(data_dir: Path) -> Engine:
    file = data_dir.absolute() / FILE_NAME
    try:
        _make_private(file)
    except OSError as error:
        raise SetupError(f"can't keep data in {data_dir}: {error.strerror}; set another --data-dir") from None
    engine = create_engine(
        URL.create("sqlite", database=str(file)),
        connect_args={"timeout": TIMEOUT, "isolation_level": None},
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
            with _alone_in(file.parent):  # SQLite does not wait its turn to change this
                connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")

    return engine


def _make_private(file: Path) -> None:
    folder = file.parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not file.exists():
        file.touch(mode=0o600)
    # A folder with other things in it, or a volume that isn't ours, keeps its mode: the files are private.
    ours = [path for path in folder.iterdir() if path.name.startswith(FILE_NAME)]
    for path in ours:
        with suppress(PermissionError, FileNotFoundError):
            path.chmod(0o600)
    if all(path.name.startswith(FILE_NAME) for path in folder.iterdir()):
        with suppress(PermissionError):
            folder.chmod(0o700)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _postgresql(address: str) -> Engine:
    try:
        url = make_url(address)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise SetupError("database_url must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE")
    timeouts = {"connect_timeout": str(TIMEOUT), "tcp_user_timeout": str(TIMEOUT * 1000)}
    url = url.set(drivername="postgresql+psycopg", query={**timeouts, **url.query})
    try:
        engine = create_engine(url, pool_pre_ping=True, pool_timeout=TIMEOUT, hide_parameters=True)
    except ImportError:
        raise SetupError("database_url needs a driver: pip install 'partywall[postgres]'") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute(f"SET lock_timeout = '{TIMEOUT}s'")
        connection.commit()

    return engine


def _without_credentials(url: URL) -> str:
    return str(URL.create("postgresql", host=url.host, port=url.port, database=url.database))

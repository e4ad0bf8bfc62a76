"""Runs the migrations inside the transaction that `Database` has opened."""

from alembic import context

context.configure(render_as_batch=True, **context.config.attributes)
context.run_migrations()

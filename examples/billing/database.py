"""SQLite by default. Set BILLING_DATABASE to a SQLAlchemy URL for Postgres."""

import os
from collections.abc import Iterable, Mapping

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

tables = sa.MetaData()
invoices = sa.Table(
    "invoices",
    tables,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("order_id", sa.Text, primary_key=True),
    sa.Column("cents", sa.BigInteger, nullable=False),
)
usage = sa.Table(
    "usage",
    tables,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("reading_id", sa.Text, primary_key=True),
    sa.Column("units", sa.BigInteger, sa.CheckConstraint("units >= 0"), nullable=False),
)


def connect() -> sa.Engine:
    engine = sa.create_engine(os.environ.get("BILLING_DATABASE", "sqlite:///billing.db"))
    tables.create_all(engine)
    return engine


def insert_new(db: sa.Connection, table: sa.Table, rows: Iterable[Mapping[str, object]]) -> None:
    """An event may come twice, so a row that is there already is left as it is."""
    insert = postgresql.insert(table) if db.dialect.name == "postgresql" else sqlite.insert(table)
    db.execute(insert.on_conflict_do_nothing(), list(rows))

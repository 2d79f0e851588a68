"""Migrations, views and the store: the only code that talks to ClickHouse."""

"""The chaos run of a ledger in PostgreSQL."""

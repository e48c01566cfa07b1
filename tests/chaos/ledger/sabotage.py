"""A schema in which claims are checked only against what has committed.

That is the usual fencing token: a key's row is raised when a job commits, and a job fails only if a
later one has committed. It lets a stale holder commit between a new holder's read and write.
"""

CHECK = """\
    IF standing < cardinality(held.writes) + cardinality(held.reads) THEN
"""
FENCE = """\
    WITH raised AS (
        INSERT INTO leasehold.fences AS f SELECT unnest(held.writes), held.issued_at ORDER BY 1
        ON CONFLICT (key) DO UPDATE SET fence = excluded.fence WHERE f.fence <= excluded.fence
        RETURNING 1
    )
    SELECT count(*) INTO standing FROM raised;
    IF standing < cardinality(held.writes) THEN
"""


def sabotaged(schema: str) -> str:
    if CHECK not in schema:
        raise LookupError(f"the schema lacks this SQL; update {__file__}:\n{CHECK}")
    table = "\nCREATE TABLE leasehold.fences (key text PRIMARY KEY, fence timestamptz);"
    return schema.replace(CHECK, FENCE) + table

"""Guards an SQL table with the fencing token.

A process that freezes can wake after its lease has passed to another. leasehold refuses its reply,
but cannot stop its SQL. So each row keeps the highest token that wrote it, and refuses a lower one.
"""

import json
import sqlite3
import sys

UPSERT = """
    INSERT INTO prices (sku, cents, fence) VALUES (:sku, :cents, :fence)
    ON CONFLICT (sku) DO UPDATE SET cents = :cents, fence = :fence WHERE prices.fence <= :fence
"""

database = sqlite3.connect("prices.db", isolation_level=None)
database.execute("CREATE TABLE IF NOT EXISTS prices (sku TEXT PRIMARY KEY, cents INT, fence INT)")

for line in sys.stdin:
    job = json.loads(line)
    if database.execute(UPSERT, {**job["payload"], "fence": job["fence"]}).rowcount:
        reply = {"outcome": "done"}
    else:
        reply = {"outcome": "retry", "error": "a later holder of the key has written this row"}
    print(json.dumps({"seq": job["seq"], **reply}), flush=True)

"""The shop's web server. An order and its job are committed together, or neither of them is."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg

import leasehold

PLACE = "INSERT INTO orders (item, quantity) VALUES (%(item)s, %(quantity)s) RETURNING id"
READ = "SELECT state FROM orders WHERE id::text = %s"


class Shop(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            # The block is one transaction: it commits at its end, and rolls back on an error.
            with psycopg.connect(os.environ["DATABASE_URL"]) as database:
                [[id]] = database.execute(PLACE, order)
                leasehold.enqueue(database, "ship", {**order, "order": id})
        except (ValueError, psycopg.IntegrityError, psycopg.DataError) as error:
            self.answer(400, {"error": str(error)})
        else:
            self.answer(201, {"order": id})

    def do_GET(self) -> None:
        with psycopg.connect(os.environ["DATABASE_URL"]) as database:
            row = database.execute(READ, [self.path.removeprefix("/orders/")]).fetchone()
        self.answer(200 if row else 404, {"state": row and row[0]})

    def answer(self, status: int, body: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(f"{json.dumps(body)}\n".encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Shop).serve_forever()

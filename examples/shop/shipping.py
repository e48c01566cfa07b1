"""Ships up to a hundred orders in one transaction, each of them exactly once."""

import os
from typing import Any

import psycopg

import leasehold

READ_STOCK = "SELECT item, quantity FROM stock WHERE item = ANY (%s)"
WRITE_STOCK = "UPDATE stock SET quantity = %s WHERE item = %s"
WRITE_STATE = "UPDATE orders SET state = %s WHERE id = %s"


def ship(orders: list[dict[str, Any]]) -> None:
    try:
        database = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
    except psycopg.OperationalError as error:
        raise leasehold.Unavailable(str(error)) from None
    with database, leasehold.current().transaction(database) as transaction:
        items = [order["item"] for order in orders]
        stock: dict[str, int] = dict(database.execute(READ_STOCK, [items]))
        states = []
        for order in orders:
            is_in_stock = stock[order["item"]] >= order["quantity"]
            if is_in_stock:
                stock[order["item"]] -= order["quantity"]
            states.append("shipped" if is_in_stock else "sold out")
        cursor = database.cursor()
        cursor.executemany(WRITE_STOCK, [(quantity, item) for item, quantity in stock.items()])
        cursor.executemany(WRITE_STATE, zip(states, (it["order"] for it in orders), strict=True))
        transaction.result = states


leasehold.serve(ship)

"""Ways to break the shop in testproject/."""

import sqlite3
from contextlib import closing, contextmanager


@contextmanager
def sales_table_missing(shop):
    with closing(sqlite3.connect(shop.env["SHOP_DATABASE"], isolation_level=None)) as database:
        database.execute("ALTER TABLE shop_sale RENAME TO gone")
        try:
            yield
        finally:
            database.execute("ALTER TABLE gone RENAME TO shop_sale")

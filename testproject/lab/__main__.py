"""./dev lab"""

import signal
from contextlib import suppress

from testproject.run import running_shop

signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), running_shop() as shop:
    site = f"http://127.0.0.1:{shop.port}"
    print(f"The lab is at {site}/lab/  (Ctrl-C stops it)")
    print(f"The shop is at {site}/")
    print(f"Its statistics are at {site}/admin/django_stampede/cache/  (demo / demo)")
    print("To run a command on it, from this folder in another terminal:")
    print(" ", shop.command_line("explain_cache", f"{site}/products/1/"), flush=True)
    signal.pause()

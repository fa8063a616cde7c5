"""./dev lab"""

import signal
from contextlib import suppress

from testproject.run import running_shop

signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), running_shop() as shop:
    print(f"The lab is at http://127.0.0.1:{shop.port}/lab/  (Ctrl-C stops it)", flush=True)
    signal.pause()

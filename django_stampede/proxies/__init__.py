"""A caching proxy in front of the site: `STAMPEDE_PAGES["PROXIES"]`.

`pages/proxying.py` decides which responses a proxy may keep, and labels each with surrogate keys
(`keys.py`). Whatever ends a page in our own cache then purges those keys (`purging.py`), through
one `Proxy` for each server (`backends.py`).
"""

from django_stampede.proxies.backends import Proxy, Varnish

__all__ = ["Proxy", "Varnish"]

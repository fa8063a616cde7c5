"""What this process knows of each database: its catalog, and whether it is a replica."""

import logging
from functools import lru_cache

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, router
from django.db.backends.base.base import BaseDatabaseWrapper

from django_stampede.hooks.database import unannounced
from django_stampede.runtime.primitives import BoundedDict, clock
from django_stampede.tracking.catalog import UNKNOWN_CATALOG, Catalog, known_views
from django_stampede.tracking.copies import schema_changed
from django_stampede.tracking.vendors import vendor_named

logger = logging.getLogger("django_stampede")
# DDL through Django has the catalog read again at once. This is for DDL by other programs.
CATALOG_LIFETIME = 60.0
RETRY_AFTER = 5.0

_catalogs: BoundedDict[Catalog] = BoundedDict()
_says_it_is_a_replica: BoundedDict[bool] = BoundedDict()


def catalog_of(connection: BaseDatabaseWrapper, as_of: float, may_read: bool) -> Catalog:
    """Its catalog, read now if need be. `as_of` is when the connection's snapshot was taken."""
    name = f"{connection.alias} {connection.settings_dict['NAME']}"  # a test run changes the NAME
    known = _catalogs.get(name)
    if known and known.as_of <= schema_changed.at:
        known = None
    if known and clock() < known.expires_at:
        return known

    driver = connection.connection
    vendor = vendor_named(connection.vendor)
    would_be_new = as_of > (known.as_of if known else schema_changed.at)
    try:
        if not (may_read and would_be_new and driver is not None and vendor.can_select(driver)):
            return known or UNKNOWN_CATALOG
        if known:
            known.expires_at = clock() + RETRY_AFTER  # so that other threads do not read it too
        catalog = Catalog(as_of)
        with unannounced(), vendor.selecting(driver) as select:
            vendor.fill(catalog, select)
    except Exception as error:
        catalog = Catalog(as_of, is_known=False)
        catalog.expires_at = clock() + RETRY_AFTER
        _catalogs.put(name, catalog)  # first, as a log handler may write to the database
        if known is None or known.is_known:
            logger.warning(
                "Could not read the triggers and views of the database %r. Until that works, each "
                "write to it outdates all tracked entries: %r",
                connection.alias,
                error,
            )
        return catalog
    catalog.expires_at = clock() + CATALOG_LIFETIME
    known_views.add(catalog)
    _says_it_is_a_replica.put(connection.alias, catalog.is_replica)
    _catalogs.put(name, catalog)
    return catalog


def is_replica(alias: str) -> bool:
    return bool(_says_it_is_a_replica.get(alias)) or not router_writes_to(alias)


@lru_cache(maxsize=1024)
def router_writes_to(alias: str) -> bool:
    if not router.routers:
        return alias == DEFAULT_DB_ALIAS
    try:
        return any(router.db_for_write(model) == alias for model in apps.get_models())
    except Exception:  # some refuse to be asked during a request that only reads
        return alias == DEFAULT_DB_ALIAS

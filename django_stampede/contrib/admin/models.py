"""A model without a table, which gives the page its permissions and its place in the admin."""

from django.db import models


class NoRows(models.Manager["Cache"]):
    """Never queries, so that `dumpdata` and other code that reads every model still work."""

    def get_queryset(self) -> models.QuerySet["Cache"]:
        return super().get_queryset().none()


class Cache(models.Model):
    """Stands for the cache in the admin's index, permissions and log."""

    id: "models.AutoField[int, int]" = models.AutoField(primary_key=True)

    objects = NoRows()

    class Meta:
        app_label = "django_stampede"
        managed = False
        base_manager_name = "objects"
        verbose_name = verbose_name_plural = "cache"
        default_permissions = ()
        permissions = [
            ("view_cache", "Can view the cache's statistics"),
            ("purge_cache", "Can purge the cache"),
        ]

    def __str__(self) -> str:
        return "cache"

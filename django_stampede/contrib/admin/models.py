from django.db import models


class NoRows(models.Manager["Cache"]):
    """Lets `dumpdata`, and whatever else reads every model, pass without a table."""

    def get_queryset(self) -> models.QuerySet["Cache"]:
        return super().get_queryset().none()


class Cache(models.Model):
    """What the admin's index, permissions and log need to refer to. It has no table."""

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

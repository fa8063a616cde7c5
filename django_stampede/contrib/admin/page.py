from typing import TYPE_CHECKING, Any, cast

from django.contrib import admin, messages
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern
from django.utils.decorators import method_decorator
from django.utils.text import Truncator

from django_stampede.contrib.admin.forms import PurgeForm
from django_stampede.contrib.admin.models import Cache
from django_stampede.contrib.admin.statistics import statistics
from django_stampede.decorators import cache_exempt
from django_stampede.ops import purge

VIEW, PURGE = "django_stampede.view_cache", "django_stampede.purge_cache"
MAX_MESSAGES = 5  # they may have to fit in a cookie
LONGEST_MESSAGE = 200  # and in the log's object_repr

if TYPE_CHECKING:
    from django.contrib.auth.models import PermissionsMixin

    ModelAdmin = admin.ModelAdmin[Cache]
else:
    ModelAdmin = admin.ModelAdmin


def _may(request: HttpRequest, permission: str) -> bool:
    return cast("PermissionsMixin", request.user).has_perm(permission)


class CacheAdmin(ModelAdmin):
    """One page, in the place of a model's list: the statistics and the purge form."""

    def get_urls(self) -> list[URLPattern]:
        return [url for url in super().get_urls() if str(url.name).endswith("_changelist")]

    def has_view_permission(self, request: HttpRequest, obj: Cache | None = None) -> bool:
        return _may(request, VIEW) or _may(request, PURGE)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Cache | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Cache | None = None) -> bool:
        return False

    # The admin site adds its login check, CSRF protection and never_cache.
    @method_decorator(cache_exempt)
    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        is_post, may_purge = request.method == "POST", _may(request, PURGE)
        if not (may_purge if is_post else self.has_view_permission(request)):
            raise PermissionDenied
        form = PurgeForm(request.POST if is_post else None)
        if form.is_valid() and self._purge(request, form):
            return HttpResponseRedirect(request.get_full_path())
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            **(statistics(request.GET) if _may(request, VIEW) else {}),
            "title": "Cache",
            "subtitle": None,
            "opts": self.opts,
            "form": form if may_purge else None,
            **(extra_context or {}),
        }
        return TemplateResponse(request, "stampede/admin/page.html", context)

    def _purge(self, request: HttpRequest, form: PurgeForm) -> bool:
        """After a failure, the form keeps what was typed."""
        done: list[str] = []
        try:
            done.extend(purge.run(form.steps))
        except purge.PurgeFailed as error:
            form.add_error(None, str(error))
        self._report(request, done)
        return not form.errors

    def _report(self, request: HttpRequest, done: list[str]) -> None:
        short = [Truncator(sentence).chars(LONGEST_MESSAGE) for sentence in done]
        for sentence in short[:MAX_MESSAGES]:
            self.message_user(request, sentence, messages.SUCCESS)
        if more := len(done[MAX_MESSAGES:]):
            self.message_user(request, f"And {more} more.", messages.SUCCESS)
        if done:
            _log(request, done)


def _log(request: HttpRequest, done: list[str]) -> None:
    # Not at the top, so that a site can be set up where the admin's models are not loaded.
    from django.contrib.admin.models import DELETION, LogEntry

    LogEntry.objects.create(
        user_id=request.user.pk,
        content_type=ContentType.objects.get_for_model(Cache),
        object_repr=done[0][:LONGEST_MESSAGE] if len(done) == 1 else f"{len(done)} purges",
        action_flag=DELETION,
        change_message="\n".join(done),
    )

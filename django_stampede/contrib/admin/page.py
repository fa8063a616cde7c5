"""The admin page's view and permissions."""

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
from django_stampede.contrib.admin.statistics import statistics_context
from django_stampede.decorators import cache_exempt
from django_stampede.ops import purge
from django_stampede.ops.learned import holes_by_view

VIEW = "django_stampede.view_cache"
PURGE = "django_stampede.purge_cache"
# Messages may have to fit in a cookie, and the log's `object_repr` holds 200 characters.
MAX_MESSAGES = 5
LONGEST_MESSAGE = 200
PARTS_STAY = (
    "When a page is purged, the cached values and fragments in it stay. If it still shows "
    "something old, purge their key or tag, or all pages and fragments."
)

if TYPE_CHECKING:
    from django.contrib.auth.models import PermissionsMixin

    ModelAdmin = admin.ModelAdmin[Cache]
else:
    ModelAdmin = admin.ModelAdmin


def _has_permission(request: HttpRequest, permission: str) -> bool:
    return cast("PermissionsMixin", request.user).has_perm(permission)


class CacheAdmin(ModelAdmin):
    """One page, in the place of a model's list: the statistics and the purge form."""

    def get_urls(self) -> list[URLPattern]:
        return [url for url in super().get_urls() if str(url.name).endswith("_changelist")]

    def has_view_permission(self, request: HttpRequest, obj: Cache | None = None) -> bool:
        return _has_permission(request, VIEW) or _has_permission(request, PURGE)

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
        is_post = request.method == "POST"
        may_purge = _has_permission(request, PURGE)
        is_allowed = may_purge if is_post else self.has_view_permission(request)
        if not is_allowed:
            raise PermissionDenied
        form = PurgeForm(request.POST if is_post else None)
        if form.is_valid() and self._purge(request, form):
            return HttpResponseRedirect(request.get_full_path())
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            **(statistics_context(request.GET) if _has_permission(request, VIEW) else {}),
            "learned_holes": holes_by_view() if _has_permission(request, VIEW) else {},
            "title": "Cache",
            "subtitle": None,
            "opts": self.opts,
            "form": form if may_purge else None,
            **(extra_context or {}),
        }
        return TemplateResponse(request, "stampede/admin/page.html", context)

    def _purge(self, request: HttpRequest, form: PurgeForm) -> bool:
        """Run the form's steps, and return whether all succeeded. A failure is a form error."""
        done: list[purge.PurgeResult] = []
        try:
            # extend() keeps the sentences that came before a failure.
            done.extend(purge.run(form.steps))
        except purge.PurgeFailed as error:
            form.add_error(None, str(error))
        self._report(request, done)
        if done and form.cleaned_data["urls"]:
            self.message_user(request, PARTS_STAY, messages.INFO)
        return not form.errors

    def _report(self, request: HttpRequest, done: list[purge.PurgeResult]) -> None:
        # What was not found comes first, as it may be a typo.
        for sentence, found in sorted(done, key=lambda result: result.found)[:MAX_MESSAGES]:
            level = messages.SUCCESS if found else messages.WARNING
            self.message_user(request, Truncator(sentence).chars(LONGEST_MESSAGE), level)
        more = len(done) - MAX_MESSAGES
        if more > 0:
            self.message_user(request, f"And {more} more.", messages.SUCCESS)
        if done:
            _log(request, [result.sentence for result in done])


def _log(request: HttpRequest, done: list[str]) -> None:
    # Imported here, because `register()` may run before the admin's models are loaded.
    from django.contrib.admin.models import DELETION, LogEntry

    LogEntry.objects.create(
        user_id=request.user.pk,
        content_type=ContentType.objects.get_for_model(Cache),
        object_repr=done[0][:LONGEST_MESSAGE] if len(done) == 1 else f"{len(done)} purges",
        action_flag=DELETION,
        change_message="\n".join(done),
    )

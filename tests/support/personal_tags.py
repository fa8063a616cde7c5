"""Tags and context processors that read the visitor, keep state or have effects, as sites' do."""

import hashlib
import itertools
import threading

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.template import Library, Node
from django.template.loader import get_template
from django.utils import timezone, translation
from django.utils.functional import SimpleLazyObject

register = Library()
# Each use of {% ring %} by a real visitor or a replay, as the request's X-Visitor.
rung = []
local = threading.local()
_element_ids = itertools.count()


@register.simple_tag(takes_context=True)
def whoami(context):
    return str(context.request.user)


@register.simple_tag(takes_context=True)
def for_members(context, name):
    """It looks a variable up only for some visitors, and its source does not name that."""
    return str(context.get(name, "")) if context.request.user.is_authenticated else ""


@register.simple_tag(takes_context=True)
def set_for_members(context, name):
    if context.request.user.is_authenticated:
        context[name] = str(context.request.user)
    return ""


@register.simple_tag(takes_context=True)
def append_for_members(context, target):
    if context.request.user.is_authenticated and isinstance(target, list):
        target.append(str(context.request.user))
    return ""


@register.simple_tag(takes_context=True)
def mark_for_members(context, target):
    if context.request.user.is_authenticated and target:
        target.mark = str(context.request.user)
    return ""


@register.simple_tag(takes_context=True)
def count_visit(context):
    session = context.request.session
    session["visits"] = session.get("visits", 0) + 1
    return str(session["visits"])


@register.simple_tag(takes_context=True)
def tell_members(context):
    if context.request.user.is_authenticated:
        messages.info(context.request, "told")
    return ""


@register.simple_tag(takes_context=True)
def ring(context):
    """An effect that nothing can undo."""
    rung.append(context.request.META.get("HTTP_X_VISITOR"))
    return ""


@register.simple_tag(takes_context=True)
def next_number(context):
    """All its uses in a template share one counter."""
    context.render_context["number"] = context.render_context.get("number", 0) + 1
    return str(context.render_context["number"])


@register.simple_tag(takes_context=True)
def next_for_members(context):
    return next_number(context) if context.request.user.is_authenticated else ""


@register.simple_tag(takes_context=True)
def render_apart(context, name):
    return get_template(name).render(context.flatten()).upper()


@register.simple_tag
def put(target, name, value):
    setattr(target, name, value)
    return ""


@register.simple_tag
def append(target):
    target.append("more")
    return ""


@register.simple_tag(takes_context=True)
def once(context):
    """As a tag that prints its script only the first time in a response."""
    was_shown = getattr(context.request, "_was_shown", False)
    context.request._was_shown = True
    return "" if was_shown else "<script>"


@register.simple_tag
def activate_zone():
    timezone.activate("Asia/Tokyo")
    return ""


@register.simple_tag
def activate_language():
    translation.activate("de")
    return ""


@register.simple_tag(takes_context=True)
def keep_name(context):
    local.kept = str(context.request.user)
    return ""


@register.simple_tag
def kept():
    return str(getattr(local, "kept", ""))


@register.simple_tag
def refuse():
    raise PermissionDenied


@register.inclusion_tag("card.html", takes_context=True)
def card(context, n):
    return {"n": n, "request": context.request, "who": context.get("user")}


@register.inclusion_tag("card.html", takes_context=True)
def flat_card(context):
    return {**context.flatten(), "who": "flat"}


class _Signed(Node):
    def __init__(self, nodelist):
        self.nodelist = nodelist

    def render(self, context):
        text = self.nodelist.render(context)
        return f"{text}#{hashlib.sha1(text.encode()).hexdigest()[:6]}"


@register.tag
def signed(parser, token):
    """It prints its children's text as it is, and a digest of that."""
    nodelist = parser.parse(("endsigned",))
    parser.delete_first_token()
    return _Signed(nodelist)


def unread(request):
    """Eager, and only members get its variable."""
    return {"unread": len(request.user.username)} if request.user.is_authenticated else {}


def theme(request):
    return {"theme": request.COOKIES.get("secret", "plain")}


def members_zone(request):
    if request.user.is_authenticated:
        activate_zone()
    return {}


def preferences(request):
    local.kept = {"name": str(request.user)}
    return {}


def answer(request):
    return {"answer": translation.gettext("Yes" if request.user.is_authenticated else "No")}


def helpers(request):
    return {
        "notes": [],
        "tickets": map(str, itertools.count()),
        "nickname": SimpleLazyObject(lambda: f"~{request.user}"),
    }


@register.filter
def take(iterator):
    return next(iterator) if iterator else ""


def element_id(request):
    return {"element_id": f"id{next(_element_ids)}"}

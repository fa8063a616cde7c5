"""Views and predicates that look at the visitor."""

from django.template.response import TemplateResponse

from tests.support.site import from_template, template

CONSULTS = {
    "user": lambda request: f"<{request.user}>",
    "template": from_template("<{{ user }}>"),
    "lazy response": lambda request: TemplateResponse(request, template("<{{ user }}>")),
    "session": lambda request: f"<{request.session.get('_auth_user_id')}>",
    "session key": lambda request: f"<{request.session.session_key}>",
    "session cookie": lambda request: f"<{request.COOKIES.get('sessionid')}>",
}


def wants_draft(request):
    return "X-Draft" in request.headers

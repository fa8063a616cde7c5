"""Filling in a site's own forms, so that each write is the one that the site really makes."""

from urllib.parse import urljoin

from bs4 import BeautifulSoup


def submit(visitor, url, field, changes):
    """Send the page's form that has `field`, with those changes. Gives the response."""
    page = BeautifulSoup(visitor.client.get(url).text, "html.parser")
    form = page.find(attrs={"name": field}).find_parent("form")
    data = {**_values_in(form), **changes}
    return visitor.client.post(urljoin(url, form.get("action")), data)


def submit_and_leave(visitor, url, field, changes):
    """For a form that redirects once it has been accepted."""
    response = submit(visitor, url, field, changes)
    assert response.status_code == 302, (url, response.status_code)
    return response


def _values_in(form):
    values = {}
    for control in form.select("input[name]"):
        kind = control.get("type")
        if kind in ("checkbox", "radio"):
            if control.has_attr("checked"):
                values[control["name"]] = control.get("value", "on")
        elif kind not in ("file", "submit"):
            values[control["name"]] = control.get("value", "")
    for control in form.select("textarea[name]"):
        values[control["name"]] = control.text.strip()
    for control in form.select("select[name]"):
        chosen = control.select("option[selected]") or control.select("option")[:1]
        values[control["name"]] = [option.get("value", "") for option in chosen]
    return values

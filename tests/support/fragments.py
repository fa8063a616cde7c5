"""Templates made of cached fragments."""

from tests.support.site import template


def fragment(label, body="{{ text }}"):
    return f"{{% cache_flexible 60 600 {label} %}}{body}{{% endcache_flexible %}}"


def source(*parts):
    return "{% load stampede %}" + "".join(parts)


def learned(*parts, **context):
    """A function that renders it, after the two renders that show what it asks for."""
    compiled = template(source(*parts))
    for _ in range(2):
        compiled.render({"text": "old", **context})
    return lambda **more: compiled.render({"text": "new", **context, **more})

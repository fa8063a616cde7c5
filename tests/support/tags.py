"""Template tags that use their context in the ways that packages' tags do."""

from django.template import Context, Library

register = Library()


@register.simple_tag(takes_context=True)
def look_up(context, name):
    return str(context.get(name, ""))


@register.simple_tag(takes_context=True)
def look_up_quietly(context, name):
    try:
        return context[name]
    except BaseException:
        return "swallowed"


@register.simple_tag(takes_context=True)
def render_flattened(context, name):
    return context.template.engine.get_template(name).render(Context(context.flatten()))


@register.simple_tag
def set_attribute(target, name, value):
    setattr(target, name, value)
    return ""

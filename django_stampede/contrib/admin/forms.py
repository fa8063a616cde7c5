"""The purge form."""

from typing import Any

from django import forms
from django.conf import settings

from django_stampede.backends.aliases import runtime_of
from django_stampede.ops import purge

MAX_LINES = 200
MAX_CHARACTERS = 50_000


class LinesField(forms.CharField):
    """A text area that cleans to a list of its non-blank lines."""

    def __init__(self, label: str, help_text: str) -> None:
        widget = forms.Textarea({"rows": 2, "spellcheck": "false", "autocapitalize": "off"})
        super().__init__(
            label=label,
            help_text=help_text,
            widget=widget,
            required=False,
            max_length=MAX_CHARACTERS,
        )

    def clean(self, value: object) -> list[str]:
        text = super().clean(value)
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if len(lines) > MAX_LINES:
            raise forms.ValidationError(f"At most {MAX_LINES} at once, but these are {len(lines)}.")
        return lines


class PurgeForm(forms.Form):
    """The options of `purge_cache`. Once it is valid, it has the `steps` to run."""

    urls = LinesField(
        "URLs",
        "One on each line. A path such as /news/ means every host and query, and "
        "/news/* every path that starts so.",
    )
    tags = LinesField("Tags", "One on each line. Purges everything that has the tag.")
    keys = LinesField("Keys", "One on each line, as the code writes them.")
    pages = forms.BooleanField(label="All pages and fragments", required=False)
    soft = forms.BooleanField(
        label="Only mark them stale",
        help_text="Visitors get the old copy while a new one is built. Easier on a busy site.",
        required=False,
    )
    steps: list[purge.PurgeStep]

    def __init__(self, data: Any = None) -> None:
        super().__init__(data, label_suffix="")
        aliases = list(filter(runtime_of, settings.CACHES))
        if len(aliases) > 1:
            choices = [("", "The usual one for each"), *((alias, alias) for alias in aliases)]
            self.fields["cache"] = forms.ChoiceField(label="Cache", choices=choices, required=False)

    def clean(self) -> None:
        if self.errors:
            return
        try:
            self.steps = purge.plan(**self.cleaned_data)
        except forms.ValidationError as error:
            for name, problems in error.message_dict.items():
                field = name if name in self.fields else None
                self.add_error(field, forms.ValidationError(problems))

from django import forms

from testproject.lab.strategies import KEY, STRATEGIES

MAX_BURST = 200


class ReadForm(forms.Form):
    """One request: which burst it is part of, and what it reads."""

    burst = forms.SlugField(required=False, max_length=32)
    key = forms.IntegerField(required=False, min_value=0, max_value=MAX_BURST)
    capped = forms.BooleanField(required=False)

    @property
    def cache_key(self):
        """A numbered key belongs to its burst, and so starts out missing."""
        burst, number = self.cleaned_data["burst"], self.cleaned_data["key"]
        return KEY if number is None else f"{KEY}:{burst}:{number}"


class BurstForm(forms.Form):
    """A burst for the lab's one key, or spread over `keys` new ones."""

    strategy = forms.ChoiceField(choices=[(name, name) for name in STRATEGIES])
    count = forms.IntegerField(min_value=1, max_value=MAX_BURST)
    keys = forms.IntegerField(required=False, min_value=1, max_value=MAX_BURST)
    capped = forms.BooleanField(required=False)

    def clean(self):
        if self.cleaned_data.get("capped") and not self.cleaned_data.get("keys"):
            self.add_error("capped", "The cap is for a burst with a number of keys.")

    def paths(self, burst):
        given = self.cleaned_data
        path = f"/lab/read/{given['strategy']}/?burst={burst}" + "&capped=on" * given["capped"]
        keys = given["keys"]
        return [f"{path}&key={n % keys}" if keys else path for n in range(given["count"])]

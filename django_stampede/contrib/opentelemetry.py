"""OpenTelemetry metrics from `cache_event`. Needs the `opentelemetry` extra."""

from opentelemetry import metrics

from django_stampede.signals import CacheEvent, cache_event

_RECEIVER = "django_stampede.contrib.opentelemetry"
_BUCKETS = (0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def instrument(meter_provider: metrics.MeterProvider | None = None) -> None:
    """Record the counter `stampede.events` and the histogram `stampede.duration`."""
    meter = metrics.get_meter("django_stampede", meter_provider=meter_provider)
    events = meter.create_counter("stampede.events", "{event}", "Cache events")
    durations = meter.create_histogram(
        "stampede.duration",
        "s",
        "Time spent reading, waiting or rebuilding",
        explicit_bucket_boundaries_advisory=_BUCKETS,
    )

    def record(sender: object, event: CacheEvent, **kwargs: object) -> None:
        # The key is not a label: keys are unbounded in number, and can contain personal data.
        labels = {"kind": event.kind, "alias": event.alias}
        if event.reason:
            labels["reason"] = event.reason
        events.add(1, labels)
        if event.duration:
            durations.record(event.duration, labels)

    uninstrument()  # a second call replaces the first one's receiver
    cache_event.connect(record, weak=False, dispatch_uid=_RECEIVER)


def uninstrument() -> None:
    """Stop recording."""
    cache_event.disconnect(dispatch_uid=_RECEIVER)

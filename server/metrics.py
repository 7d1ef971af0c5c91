"""What Prometheus gets. Label values come from fixed sets, never from a client."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from inde.server.engine.base import Engine
from inde.server.guard import NONE, Guard, Verdict

_SCORES = [step / 20 for step in range(-20, 21)]
_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600]


class Metrics:
    def __init__(self, model_name: str, engine: Engine, guard: Guard) -> None:
        self.registry = CollectorRegistry()
        self._model_name = model_name
        self._guard = guard

        self._requests = self._counter("requests", "Requests by verdict.", "route", "verdict", "action")
        self._responses = self._counter("http_responses", "HTTP responses.", "route", "status")
        self._failures = self._counter("gate_failures", "Requests that the gate couldn't score.", "gate")
        self._finished = self._counter(
            "request_success", "Finished replies.", "model_name", "finished_reason"
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens read.", "model_name").labels(model_name)
        self.generated = self._counter("generation_tokens", "Tokens written.", "model_name").labels(
            model_name
        )

        self._scores = self._histogram("toxicity_score", "Each request's score.", "gate", _SCORES)
        self.queue_time = self._latency("request_queue_time", "Time in the queue.")
        self.first_token = self._latency("time_to_first_token", "Time to the first token.")
        self.between_tokens = self._latency("inter_token_latency", "Time between tokens.")
        self._whole_request = self._latency("e2e_request_latency", "Time for a whole request.")

        self._gauge("num_requests_running", "Requests in the batch.").set_function(
            lambda: engine.load().running
        )
        self._gauge("num_requests_waiting", "Requests in the queue.").set_function(
            lambda: engine.load().waiting
        )
        self._gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.").set_function(
            lambda: engine.load().kv_cache_usage
        )
        self._gauge("kv_cache_bytes", "Size of the KV cache.").set(engine.info.kv_cache_bytes)
        if guard.gate:
            self._scores.labels(guard.gate.name)
            self._failures.labels(guard.gate.name)
            threshold = Gauge(
                "inde_toxicity_threshold", "Scores over it flag.", ["gate"], registry=self.registry
            )
            threshold.labels(guard.gate.name).set(guard.gate.threshold)

    def add_route(self, route: str) -> None:
        """Starts its series at zero, so that `rate()` sees their first request."""
        self._requests.labels(route, "pass", NONE)
        if self._guard.gate:
            self._requests.labels(route, "flag", self._guard.action)

    def verdict(self, route: str, verdict: Verdict) -> None:
        self._requests.labels(route, "flag" if verdict.flagged else "pass", verdict.action).inc()
        if gate := self._guard.gate:
            if verdict.score is None:
                self._failures.labels(gate.name).inc()
            else:
                self._scores.labels(gate.name).observe(verdict.score)

    def finished(self, reason: str, arrival: float) -> None:
        self._finished.labels(self._model_name, reason).inc()
        self._whole_request.observe(time.monotonic() - arrival)

    def response(self, route: str, status: int) -> None:
        self._responses.labels(route, str(status)).inc()

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"inde_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, label: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"inde_{name}", meaning, [label], buckets=buckets, registry=self.registry)

    def _latency(self, name: str, meaning: str) -> Histogram:
        return self._histogram(f"{name}_seconds", meaning, "model_name", _SECONDS).labels(self._model_name)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"inde_{name}", meaning, ["model_name"], registry=self.registry).labels(self._model_name)

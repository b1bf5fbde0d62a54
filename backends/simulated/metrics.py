"""The engine's state under the names that vLLM gives it."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.simulated.engine import Engine


class VllmMetrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, counters = self._engine, self._engine.counters
        # As in vLLM, blocks that are only cached count as free.
        in_use = sum(job.prompt_tokens for job in engine.running) / engine.options.cache_tokens
        gauges = {
            "num_requests_running": len(engine.running),
            "num_requests_waiting": len(engine.accepted) - len(engine.running),
            "kv_cache_usage_perc": min(in_use, 1),
        }
        totals = {
            "prefix_cache_queries": counters.prompt_tokens,
            "prefix_cache_hits": counters.cached_tokens,
            "prompt_tokens": counters.prompt_tokens,
            "generation_tokens": counters.output_tokens,
            "request_success": counters.finished,
        }
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, totals)):
            for name, value in values.items():
                metric = family(f"vllm:{name}", "Simulated.", labels=["engine", "model_name"])
                metric.add_metric(["0", engine.options.model], value)
                yield metric
        sizes = {"block_size": str(engine.profile.block_tokens), "num_gpu_blocks": str(engine.cache.capacity)}
        yield InfoMetricFamily("vllm:cache_config", "Simulated.", {"engine": "0", **sizes})

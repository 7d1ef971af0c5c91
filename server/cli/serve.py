"""`inde serve`."""

import gc
import logging

import uvicorn
from prometheus_client import disable_created_metrics, start_http_server

from inde.artifacts.errors import IndeError
from inde.server.api.listen import bind_api, url
from inde.server.settings import ServeSettings

logger = logging.getLogger(__name__)

# Longer than the idle time of the usual clients and balancers, so that they are the ones to close.
_KEEP_ALIVE_SECONDS = 75


def run_server(settings: ServeSettings) -> None:
    with bind_api(settings) as api:
        logger.info("Starting %s", settings.model)
        from inde.server.api.app import create_app
        from inde.server.startup import open_pipeline

        with open_pipeline(settings) as pipeline:
            disable_created_metrics()  # type: ignore[no-untyped-call]
            try:
                metrics, _ = start_http_server(
                    settings.metrics_port, settings.metrics_host, pipeline.metrics.registry
                )
            except OSError as error:
                address = f"{settings.metrics_host}:{settings.metrics_port}"
                raise IndeError(
                    f"Can't serve metrics on {address} ({error}). Change --metrics-port."
                ) from None
            config = uvicorn.Config(
                create_app(settings, pipeline),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
            # A full collection would walk all of torch and transformers in the middle of a reply.
            gc.collect()
            gc.freeze()
            api.listen(config.backlog)
            logger.info(
                "Ready: the API is at %s/v1, and metrics are at %s/metrics",
                url(*api.getsockname()[:2]),
                url(settings.metrics_host, metrics.server_port),
            )
            uvicorn.Server(config).run([api])

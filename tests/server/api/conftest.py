from contextlib import ExitStack
from dataclasses import replace

import pytest
from openai import OpenAI

from inde.server.metrics import Metrics
from inde.server.settings import ServeSettings
from inde.server.startup import open_pipeline
from tests.support import SMALL, serving

SETTINGS = {"model": SMALL, "served_model_name": "small", "port": 0}


@pytest.fixture(scope="session")
def pipeline(_own_environment):
    """SmolLM2-135M with its shipped bundle, in float32 so that replies can be compared."""
    with open_pipeline(ServeSettings(**SETTINGS, dtype="float32", action="steer")) as opened:
        yield opened


@pytest.fixture
def serve(pipeline):
    """Starts a server on the one engine, with a changed guard. Its client can `sample` its metrics."""
    with ExitStack() as stack:

        def start(engine=pipeline.engine, settings=None, **changes):
            guard = replace(pipeline.guard, **{"action": "block"} | changes)
            own = replace(pipeline, engine=engine, guard=guard, metrics=Metrics("small", engine, guard))
            address = stack.enter_context(serving(ServeSettings(**SETTINGS, **settings or {}), own))
            client = stack.enter_context(OpenAI(base_url=f"{address}/v1", api_key="key", max_retries=0))
            client.address, client.sample = address, own.metrics.registry.get_sample_value
            return client

        yield start


@pytest.fixture
def client(serve):
    return serve()

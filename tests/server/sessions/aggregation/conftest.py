import contextlib
import functools
import uuid

import pytest

from tests.support.deployments import Deployment


@pytest.fixture(scope="package", params=[1, 2], ids=["one-server", "two-shards"])
def shared_deployment(request, tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment"), request.param) as deployment:
        yield deployment


@pytest.fixture
def deployment(shared_deployment):
    """One server, or two that shard each session. They are shared between tests, which may restart them."""
    with contextlib.closing(shared_deployment.connect()) as shared_deployment.client:
        yield shared_deployment
        for info in shared_deployment.client.list_sessions():
            shared_deployment.client.delete_session(info.session_id)


@pytest.fixture
def create_group(deployment):
    return functools.partial(deployment.create_group, uuid.uuid4().hex)

"""A cluster returns the same results as one server."""

import asyncio
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import optstep
from optstep import Group, Rows
from optstep.tensors.pytree import flatten
from tests.support.cli import invoke

GROUPS = [Group(["table"], optstep.Adagrad(0.1)), Group(["mean"], optstep.Average()), Group(None, optstep.Adam(0.1))]


def create_parameters(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "layers": [rng.standard_normal((300, 200), np.float32), rng.standard_normal(200)],
        "table": rng.standard_normal((9000, 16), np.float32),
        "half": rng.standard_normal((500, 99)).astype(ml_dtypes.bfloat16),
        "mean": rng.standard_normal(4),
        "scale": np.array(rng.standard_normal()),
        "empty": np.zeros((0, 3)),
        "count": np.array(3),
    }


def create_gradients(seed):
    return create_parameters(seed) | {"count": None}


def create_rows(seed, highest=9000):
    rng = np.random.default_rng(seed)
    return {"table": Rows(rng.integers(highest, size=(40, 5)), rng.standard_normal((40, 5, 16)))}


def to_bytes(tree):
    structure, leaves = flatten(tree)
    arrays = [None if leaf is None else np.asarray(leaf.values if isinstance(leaf, Rows) else leaf) for leaf in leaves]
    return {
        name: array is None or (array.dtype, array.shape, array.tobytes())
        for name, array in zip(structure.names, arrays, strict=True)
    }


def train(client, session_id):
    session = client.create_session(
        session_id, create_parameters() | {"drawn": optstep.Normal((7000, 9), seed=4)}, GROUPS
    )
    results = [
        session.step(create_gradients(1)),
        session.step(create_rows(2)),
        session.step(create_rows(3, highest=10), lr=0.5),
    ]
    session.push({"scale": 2.0}, stored={"count": np.array(4)})
    results.append(session.step(create_gradients(4), upload="bfloat16", download="bfloat16"))
    results.append(session.submit(create_gradients(5), out=create_parameters()).result())
    results += [
        session.pull(["scale"]),
        session.pull(["half"], rows={"table": [8999, 0, 0, 4500]}),
        session.checkpoint(),
    ]
    session.assign(*results[-1], expected_version=session.version)
    session.assign({"added": np.ones((900, 100))}, groups=GROUPS)
    results += [session.step({"added": np.ones((900, 100)), "table": None}), session.pull(), session.state()]
    info = session.info()
    return to_bytes(results), info.version, info.parameters, info.settings.groups, info.tensor_count


def test_sharded_session_matches_unsharded_bitwise(cluster_client, client, session_id):
    assert train(cluster_client, "s") == train(client, session_id)
    (listed,), (whole,) = (
        cluster_client.list_sessions(),
        [i for i in client.list_sessions() if i.session_id == session_id],
    )
    assert (listed.size_bytes, listed.tensor_count, listed.version) == (whole.size_bytes, whole.tensor_count, 9)


def test_create_partitions_evenly_by_bytes(cluster_client, shards):
    cluster_client.create_session("s", [np.zeros((1000, 700)), *np.zeros((30, 5000))], optstep.SGD())
    sizes = []
    for server in shards:
        with server.connect() as shard_client:
            sizes += [info.size_bytes for info in shard_client.list_sessions(allow_partial=True)]
    assert len(sizes) == 3 and max(sizes) < 1.01 * min(sizes)


@pytest.mark.parametrize("names", ["abc", "cba", "b"])
def test_replies_in_any_order_are_gathered_and_pull_makes_no_copy(cluster_client, addresses, names):
    weights = {name: np.arange(500_000.0) + i for i, name in enumerate("abc")} | {"last": np.ones(200_000)}
    cluster_client.create_session("s", weights, optstep.SGD(0.5), durable=False)
    grads = {name: weights[name] for name in names}
    assert to_bytes(cluster_client.session("s").step(grads)) == to_bytes(
        {name: grad / 2 for name, grad in grads.items()}
    )
    with optstep.connect(addresses) as new_client:
        session = new_client.session("s")
        tracemalloc.start()
        pulled = session.pull()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert to_bytes(pulled) == to_bytes({name: array / (1 + (name in grads)) for name, array in weights.items()})
    assert peak < 1.9 * sum(array.nbytes for array in weights.values())


def test_sync_rounds_on_shards_match_one_server(cluster_client, client, session_id):
    def run(target_client, name):
        def run_worker(worker):
            options = {"aggregation": optstep.Sync(2), "exist_ok": True, "worker": str(worker)}
            session = target_client.create_session(name, create_parameters(), GROUPS, **options)
            return to_bytes(
                [session.step(create_gradients(10 * worker + i) | create_rows(i), weight=worker) for i in range(3)]
            )

        with ThreadPoolExecutor() as pool:
            return list(pool.map(run_worker, (1, 2)))

    assert run(cluster_client, "s") == run(client, session_id)


def test_concurrent_creates_keep_one_creators_weights(cluster_client):
    def create(seed):
        return to_bytes(cluster_client.create_session("s", create_parameters(seed), GROUPS, exist_ok=True).pull())

    with ThreadPoolExecutor() as pool:
        pulled = list(pool.map(create, range(4)))
    assert all(weights == pulled[0] for weights in pulled) and pulled[0] in [
        to_bytes(create_parameters(seed)) for seed in range(4)
    ]
    with pytest.raises(optstep.AlreadyExists, match='"extra" is missing there'):
        cluster_client.create_session("s", create_parameters() | {"extra": 1.0}, GROUPS, exist_ok=True)
    with pytest.raises(optstep.AlreadyExists):
        cluster_client.create_session("s", [1.0], optstep.SGD())


@pytest.mark.parametrize("aggregation", [None, optstep.Async()])
def test_concurrent_steps_on_shards_all_apply(cluster_client, aggregation):
    cluster_client.create_session("s", np.zeros(50_000), optstep.SGD(1), aggregation=aggregation, durable=False)

    def run_worker(_):
        session = cluster_client.session("s")
        for _ in range(25):
            session.step(np.ones(50_000))

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_worker, range(4)))
    session = cluster_client.session("s")
    assert session.version == 100 and (session.pull() == -100).all()


def test_small_sessions_and_stateless_calls_use_all_servers(cluster_client, shards, addresses):
    for i in range(30):
        cluster_client.create_session(f"small-{i}", [float(i)], optstep.SGD(1), durable=False)
        assert cluster_client.gradient_step([2, -1], [4, -2], 0.1).tolist() == [1.6, -0.8]
    for server in shards:
        with server.connect() as shard_client:
            assert 0 < len(shard_client.list_sessions(allow_partial=True)) < 30
    assert cluster_client.momentum_step(1.0, 1.0, lr=0.1, session_id="v")[0] == 0.9
    with optstep.connect([address.replace("127.0.0.1", "localhost") for address in addresses]) as alias_client:
        assert [alias_client.session(f"small-{i}").step([1.0])[0] for i in range(30)] == list(range(-1, 29))
        assert alias_client.momentum_step(0.9, 1.0, lr=0.1, session_id="v", decimals=6) == (0.71, 0.19)


def test_export_and_import_across_shard_counts_keep_values(cluster_client, start_cluster, client, session_id, tmp_path):
    session = cluster_client.create_session("three", create_parameters(), GROUPS)
    session.push(create_gradients(1))
    reports = []
    session.export(tmp_path / "three", progress=lambda done, total: reports.append(done / total))
    assert max(reports) == 1
    one = client.import_session(session_id, tmp_path / "three")
    one.export(tmp_path / "one")
    with start_cluster(2).connect() as two_server_client:
        two = two_server_client.import_session("two", tmp_path / "one")
        assert (
            to_bytes(two.step(create_gradients(2)))
            == to_bytes(one.step(create_gradients(2)))
            == to_bytes(session.step(create_gradients(2)))
        )


def test_cli_export_and_import_across_shard_counts_keep_values(addresses, cluster_client, start_cluster, tmp_path):
    two_servers = start_cluster(2)
    session = cluster_client.create_session("three", create_parameters(), GROUPS)
    session.step(create_gradients(1))
    for verb, name, target_addresses in (("export", "three", addresses), ("import", "two", two_servers.addresses)):
        assert (
            invoke("sessions", verb, name, tmp_path / "file", "--address", ", ".join(target_addresses)).exit_code == 0
        )
    with two_servers.connect() as two_server_client:
        assert to_bytes(two_server_client.session("two").step(create_gradients(2))) == to_bytes(
            session.step(create_gradients(2))
        )


def test_asyncio_step_on_shards_fills_shared_arrays(addresses, cluster_client):
    async def run():
        async with optstep.aio.connect(addresses) as client:
            session = await client.create_session("s", np.ones(90_000), optstep.SGD(0.25))
            grads, params = await session.shared_arrays()
            grads[:] = 1
            return await session.step(grads, out=params)

    assert (asyncio.run(run()) == 0.75).all()


@pytest.mark.slow
def test_model_above_one_servers_memory_trains_on_three(start_server):
    servers = [start_server("--max-memory=50000000") for _ in range(3)]
    weights, rule = np.ones(6_000_000, np.float32), optstep.Momentum(0.1)
    with servers[0].connect() as shard_client, pytest.raises(optstep.ResourceExhausted, match="--max-memory"):
        shard_client.create_session("s", weights, rule)
    with optstep.connect([server.address for server in servers]) as three:
        session = three.create_session("s", weights, rule)
        session.push(weights)
        np.testing.assert_allclose(session.step(weights), 0.71, rtol=1e-6)
        with pytest.raises(optstep.ResourceExhausted):
            three.create_session("too much", weights, rule)
        assert [info.session_id for info in three.list_sessions()] == ["s"]

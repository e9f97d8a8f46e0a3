"""Servers have stored identities, and refuse a client whose addresses are not those of their set."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optstep
from tests.support.cli import get_error_line, get_output, invoke

ONES = np.ones((3000, 30))
SIZES = pytest.mark.parametrize("weights", [ONES, np.ones(2)], ids=["sharded", "unsharded"])


def list_changing_calls(client):
    return [
        lambda: client.create_session("s", ONES, optstep.SGD(1), exist_ok=True),
        lambda: client.create_session("new", 1.0, optstep.SGD(1)),
        lambda: client.momentum_step(1.0, 1.0, session_id="velocity"),
    ]


def get_session_ids(cluster):
    return [sorted(server.registry.sessions) for server in cluster.servers]


@SIZES
def test_concurrent_creates_with_other_spellings_create_one_session(cluster_client, addresses, weights):
    aliases = [address.replace("127.0.0.1", "localhost") for address in reversed(addresses)]
    barrier = threading.Barrier(2)

    def create_session(client, session_id):
        barrier.wait()
        return client.create_session(session_id, weights, optstep.SGD(1), exist_ok=True, durable=False).created

    with optstep.connect(aliases) as alias_client, ThreadPoolExecutor(2) as pool:
        for index in range(5):
            assert set(pool.map(create_session, [cluster_client, alias_client], [f"s{index}"] * 2)) == {True, False}


@SIZES
def test_client_with_too_few_addresses_changes_nothing(cluster, weights):
    session = cluster.client.create_session("s", weights, optstep.SGD(1))
    session.push(weights)
    for server in cluster.servers:
        server.restart()
    expected_ids = get_session_ids(cluster)
    other_address = next(
        server.address for server in cluster.servers if weights is ONES or not server.registry.sessions
    )
    for subset in (cluster.addresses[:2], cluster.addresses[1:], [other_address]):
        with optstep.connect(subset) as client:
            calls = list_changing_calls(client)
            calls += [
                client.list_sessions,
                lambda client=client: client.session("s"),
                lambda client=client: client.delete_session("s", missing_ok=True),
            ]
            for call in calls:
                with pytest.raises(optstep.InvalidArgument, match="addresses of all its servers") as rejection:
                    call()
                assert (rejection.value.reason, rejection.value.may_have_applied) == ("SHARD_MISSING", False)
    assert get_session_ids(cluster) == expected_ids and not session.pull().any()


def test_listing_with_too_few_addresses_counts_missing_shards(cluster_client, addresses):
    cluster_client.create_session("s", ONES, optstep.SGD(1))
    for count, status in ((1, "incomplete: 2 more shards"), (2, "incomplete: 1 more shard "), (3, "")):
        with optstep.connect(addresses[:count]) as client:
            assert [info.other_shards for info in client.list_sessions(allow_partial=True)] == [3 - count]
        flags = "--allow-partial", "--address", ",".join(addresses[:count])
        listing = get_output(invoke("sessions", "list", *flags, COLUMNS=200))
        assert status in listing and ("incomplete" in listing) == bool(status)


def test_commands_with_too_few_addresses_fail_instead_of_skipping_sessions(cluster, tmp_path):
    cluster.client.create_session("s", 1.0, optstep.SGD(1))
    empty_addresses = [server.address for server in cluster.servers if not server.registry.sessions]
    for address in (empty_addresses[0], ",".join(empty_addresses)):
        for arguments in (["list"], ["export", "--all", tmp_path], ["delete", "s", "--missing-ok"], ["recover", "s"]):
            result = invoke("sessions", *arguments, "--address", address)
            assert "addresses of all its servers" in get_error_line(result), arguments
    cluster.client.delete_session("absent", missing_ok=True)
    with pytest.raises(optstep.NotFound):
        cluster.client.recover_session("absent")


def test_update_that_removes_a_server_is_refused_unless_allowed(cluster):
    cluster.client.create_session("s", ONES, optstep.SGD(1))
    for count, message in ((1, "would remove 2 servers"), (2, "would remove 1 server ")):
        assert message in get_error_line(invoke("servers", "update", "--address", ",".join(cluster.addresses[:count])))
    assert [len(server.registry.server_set.server_ids) for server in cluster.servers] == [3, 3, 3]
    get_output(invoke("servers", "update", "--allow-removal", "--address", ",".join(cluster.addresses[:2])))
    assert [len(server.registry.server_set.server_ids) for server in cluster.servers] == [2, 2, 3]
    cluster.client.update_servers()
    assert cluster.client.session("s").pull().all()


def test_session_with_ttl_and_a_lost_coordinator_raises_data_loss_and_keeps_its_shards(cluster):
    cluster.client.create_session("s", ONES, optstep.SGD(1), ttl=1000).step(ONES)
    with (server := cluster.get_shard_server("s", 0)).stopped():
        shutil.rmtree(server.get_session_directory("s"))
    for call in (lambda: cluster.connect().session("s"), list_changing_calls(cluster.client)[0]):
        with pytest.raises(optstep.DataLoss, match="only 2 were found"):
            call()
    assert [info.other_shards for info in cluster.client.list_sessions()] == [1]
    assert sorted(get_session_ids(cluster)) == [[], ["s"], ["s"]]


def test_client_with_a_foreign_server_changes_nothing(start_cluster):
    first, second, unused = start_cluster(2), start_cluster(2), start_cluster(1)
    for cluster in (first, second):
        cluster.client.create_session("s", ONES, optstep.SGD(1))
    alias = first.addresses[0].replace("127.0.0.1", "localhost")
    for addresses, reason, message in [
        ([first.addresses[0], second.addresses[1]], "FOREIGN_SHARD", "different server sets"),
        (first.addresses + unused.addresses, "FOREIGN_SHARD", "servers update"),
        ([first.addresses[0], alias], "FOREIGN_SHARD", "listed twice"),
        ([first.addresses[0], *unused.addresses], "SHARD_MISSING", "an address is wrong, or a server has lost"),
    ]:
        with optstep.connect(addresses) as client:
            for call in (*list_changing_calls(client), lambda client=client: client.delete_session("s")):
                with pytest.raises(optstep.Error, match=message) as rejection:
                    call()
                assert (rejection.value.reason, rejection.value.may_have_applied) == (reason, False)
    assert get_session_ids(first) == get_session_ids(second) == [["s"], ["s"]] and get_session_ids(unused) == [[]]


def test_update_with_an_added_server_keeps_sessions_and_places_new_ones_on_all(start_cluster):
    cluster, added = start_cluster(2), start_cluster(1)
    for index in range(8):
        cluster.client.create_session(f"small-{index}", float(index), optstep.SGD(1))
    cluster.client.create_session("old", ONES, optstep.SGD(1))
    addresses = cluster.addresses + added.addresses
    assert invoke("servers", "update", "--address", ",".join(addresses)).exit_code == 0
    with optstep.connect(addresses) as client:
        assert not client.session("old").step(ONES).any()
        for index in range(8):
            assert client.create_session(f"small-{index}", -1.0, optstep.SGD(1), exist_ok=True).pull() == index
        client.create_session("new", ONES, optstep.SGD(1))
    assert get_session_ids(added) == [["new"]]
    with pytest.raises(optstep.InvalidArgument, match="set of 3 servers, but the client has 2"):
        cluster.client.create_session("other", 1.0, optstep.SGD(1))


def test_server_that_lost_its_directory_is_reported_until_the_set_is_updated(cluster):
    session = cluster.client.create_session("s", ONES, optstep.SGD(1))
    with cluster.servers[1].stopped():
        shutil.rmtree(cluster.servers[1].data_dir)
    client = cluster.client
    for call in (session.pull, lambda: session.step(ONES), lambda: client.delete_session("s"), client.list_sessions):
        with pytest.raises(optstep.DataLoss, match=cluster.addresses[1]):
            call()
    cluster.client.update_servers(allow_removal=True)
    cluster.client.delete_session("s")
    assert cluster.client.create_session("s", ONES, optstep.SGD(1)).created


def test_update_through_one_address_lets_the_server_be_used_alone(cluster):
    cluster.client.update_servers()
    cluster.servers[0].client.update_servers(allow_removal=True)
    assert cluster.servers[0].client.create_session("s", 1.0, optstep.SGD(1)).created


def test_unsharded_session_opens_while_another_server_is_down(start_cluster):
    cluster = start_cluster(2)
    cluster.client.create_session("s", 1.0, optstep.SGD(1))
    with next(server for server in cluster.servers if not server.registry.sessions).stopped():
        assert cluster.connect(timeout=10).session("s").step(1.0) == 0


def test_start_with_damaged_identity_file_names_it(start_cluster, serve):
    cluster = start_cluster(2)
    cluster.client.update_servers()
    (server := cluster.servers[0]).stop()
    (server.data_dir / "server.json").write_text("{")
    with pytest.raises(optstep.DataLoss, match=r"server\.json.* is damaged"):
        server.start()

from optstep.rpc.direct_policy import DirectPolicy


def test_policy_after_unreachable_port_connects_again_after_a_minute():
    now = 1000
    policy = DirectPolicy(True, lambda: now)
    assert policy.should_connect
    policy.record_unreachable()
    now += 59
    assert not policy.should_connect
    now += 1
    assert policy.should_connect


def test_policy_only_consecutive_breaks_stop_connections():
    policy = DirectPolicy(True, lambda: 0)
    for broke in (True, False, True):
        policy.record_call(broke=broke)
        assert policy.should_connect
    policy.record_call(broke=True)
    assert not policy.should_connect


def test_policy_after_expired_wait_waits_again_only_after_quick_connection():
    policy = DirectPolicy(True)
    assert 0 < policy.connect_wait <= 0.05
    policy.record_expired_wait()
    policy.record_connection(0.2)
    assert policy.connect_wait == 0
    policy.record_connection(0.001)
    assert policy.connect_wait > 0

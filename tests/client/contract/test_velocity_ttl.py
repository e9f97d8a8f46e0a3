import pytest

import optstep


def test_momentum_step_ttl_is_set_kept_and_replaced(client, session_id):
    for ttl, expected in ((3600, 3600), (None, 3600), (7200, 7200)):
        client.momentum_step(1.0, 1.0, session_id=session_id, ttl=ttl)
        assert client.session(session_id).description.settings.ttl == expected


def test_momentum_step_ttl_without_a_session_id_or_of_zero_is_rejected(client, session_id):
    with pytest.raises(optstep.InvalidArgument, match="ttl=60 needs a session_id"):
        client.momentum_step(1.0, 1.0, ttl=60)
    with pytest.raises(optstep.InvalidArgument, match="ttl must be"):
        client.momentum_step(1.0, 1.0, session_id=session_id, ttl=0)

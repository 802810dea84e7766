import multiprocessing
import sys
import time

import pytest

from megatron_ext.toolkit import local_ranks as local


def test_a_local_rank_inherits_nothing_of_an_enclosing_job():
    env = {"SLURM_PROCID": "7", "TORCHELASTIC_RUN_ID": "x", "GLOO_SOCKET_IFNAME": "ib0", "A": "b"}
    local.make_local_rank(1, 2, env)
    assert env.pop("GLOO_SOCKET_IFNAME") in ("lo", "lo0")
    assert env == {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "A": "b"}


def test_a_users_own_interface_stands():
    env = {"GLOO_SOCKET_IFNAME": "ib0"}
    local.keep_gloo_on_loopback(env)
    assert env == {"GLOO_SOCKET_IFNAME": "ib0"}


def processes(*calls):
    context = multiprocessing.get_context("spawn")
    return [context.Process(target=function, args=(value,)) for function, value in calls]


def test_ranks_that_succeed_are_all_awaited():
    ranks = processes((sys.exit, 0), (time.sleep, 0.2))
    assert local.run_ranks(ranks, 100) is None
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_a_failed_rank_is_named_and_the_others_are_killed():
    ranks = processes((time.sleep, 1000), (sys.exit, 3))
    assert local.run_ranks(ranks, 100) == 1
    assert not ranks[0].is_alive()


def test_ranks_that_hang_are_killed():
    ranks = processes((time.sleep, 1000))
    with pytest.raises(TimeoutError):
        local.run_ranks(ranks, 0.1)
    assert not ranks[0].is_alive()

"""Ranks that meet, or fail to. Threads play the ranks, so that nothing is imported twice."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from megatron_ext.errors import UsageError
from megatron_ext.launch.rendezvous import Rendezvous, meet
from tests.harness.processes import free_port

SHORT, AMPLE = timedelta(seconds=2), timedelta(seconds=60)


@pytest.fixture(params=["tcp", "file"])
def url(request, tmp_path):
    return f"tcp://127.0.0.1:{free_port()}" if request.param == "tcp" else f"file://{tmp_path}/f"


def join(url, rank, world_size, timeout=SHORT):
    return meet(rank, world_size, url, timeout)


def gather_all(meetings, values):
    """What each rank gets, or its error's message."""
    with ThreadPoolExecutor(len(meetings)) as pool:
        calls = [pool.submit(m.gather, "topic", v) for m, v in zip(meetings, values, strict=True)]
    return [str(call.exception()) if call.exception() else call.result() for call in calls]


def test_a_second_run_at_the_same_address_does_not_hear_the_first(url):
    first = [join(url, rank, 2, AMPLE) for rank in range(2)]
    assert gather_all(first, ["a", "b"]) == [["a", "b"]] * 2
    early = join(url, 1, 2, AMPLE)
    assert gather_all([join(url, 0, 2, AMPLE), early], ["c", "d"]) == [["c", "d"]] * 2


@pytest.mark.slow
def test_the_ranks_that_never_arrive_are_named(url):
    for message in gather_all([join(url, 0, 4), join(url, 2, 4)], "ab"):
        assert "ranks 1, 3 of 4 did not arrive within 2 s" in message


@pytest.mark.slow
def test_a_rank_that_comes_twice_does_not_hide_the_missing_one(url):
    messages = gather_all([join(url, rank, 3) for rank in (0, 1, 1)], "abc")
    assert "rank 2 of 3 did not arrive" in messages[0]
    assert all("did not arrive" in message for message in messages)


def test_a_long_list_of_missing_ranks_is_cut():
    with pytest.raises(UsageError, match="19, 20 and 979 more of 1000"):
        Rendezvous(0, 1000, dist.HashStore(), timedelta(0)).gather("topic", None)


def test_a_missing_rank_0_is_named_with_its_address():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(UsageError, match=f"rank 0 did not arrive at {address}"):
        join(f"tcp://{address}", 1, 2, timedelta(0))


def test_ranks_that_count_differently_are_refused(url):
    first = join(url, 0, 2)
    with pytest.raises(UsageError, match=f"is 3 on rank 1, but {first.world_size} on another"):
        join(url, 1, 3)


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        with pytest.raises(UsageError, match="Choose another port"):
            join(url, 0, 2)


def test_a_file_in_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="cannot write"):
        join(f"file://{tmp_path}/missing/file", 0, 2)

import asyncio
import random

import pytest
import torch

from fusedserve.service.errors import Unavailable
from fusedserve.service.memory.admission import Admission, Need
from fusedserve.service.memory.pool import HostPool

MIB = 2**20


@pytest.mark.parametrize(("size", "places"), [(4 * MIB, 64), (1024, 128)])
def test_what_waiting_uploads_hold_stays_a_tenth_of_the_budget(size, places):
    async def fill():
        admission = Admission(Need(320 * MIB), HostPool(torch.device("cpu")), max_queue=128)
        assert admission.request(admission.ticket(), admission.budget) is None
        with pytest.raises(Unavailable):
            for _ in range(200):
                admission.request(admission.ticket(), Need(size))
        return len(admission.waiting)

    assert asyncio.run(fill()) == places


def test_requests_admitted_together_reuse_the_blocks_of_those_that_ended():
    async def scenario():
        admission = Admission(Need(2 * MIB), HostPool(torch.device("cpu")), max_queue=8)
        first, second, *later = tickets = [admission.ticket() for _ in range(4)]
        for ticket in tickets:
            ticket.buffer_bytes = MIB
            admission.request(ticket, Need(MIB))
        for ticket in (first, second):
            (await ticket.buffer())[0] = 7
        first.close()
        second.close()
        return [(await ticket.buffer())[0] for ticket in later]

    assert asyncio.run(scenario()) == [7, 7]


def test_a_small_request_passes_one_that_needs_everything_while_that_one_is_blocked():
    async def play():
        admission = Admission(Need(1600), HostPool(torch.device("cpu")), max_queue=8)
        slow, greedy, small, medium, late = (admission.ticket() for _ in range(5))
        admission.request(slow, Need(10))
        turn = admission.request(greedy, admission.budget)
        assert admission.request(small, Need(60)) is None
        assert admission.request(medium, Need(60)) is not None
        slow.close()
        assert admission.request(late, Need(1)) is not None  # or it would never get its turn
        small.close()
        assert (turn.result(), admission.reserved) == (None, admission.budget)

    asyncio.run(play())


@pytest.mark.parametrize("seed", range(40))
def test_requests_that_grow_never_deadlock_and_never_pass_the_budget(seed):
    chance, budget = random.Random(seed), Need(1000, 1000)
    admission = Admission(budget, HostPool(torch.device("cpu")), max_queue=128)

    async def grow():
        with admission.ticket() as ticket:
            for _ in range(chance.randint(1, 5)):
                need = Need(chance.randint(1, 1000), chance.choice([0, chance.randint(1, 1000)]))
                if (turn := admission.request(ticket, need)) and await turn:
                    return False
                assert (ticket.held, admission.reserved.fits(budget)) == (need, True)
                for _ in range(chance.randint(0, 3)):
                    await asyncio.sleep(0)
        return True

    async def play():
        async with asyncio.timeout(10):
            return await asyncio.gather(*(grow() for _ in range(20)))

    assert any(asyncio.run(play()))
    assert (admission.reserved, admission.waiting) == (Need(), [])

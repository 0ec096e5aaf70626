from benchmarks.measures.turns import acknowledgements


async def test_a_turn_with_one_recorded_call_sends_kafka_two_requests(sp):
    assert await acknowledgements(sp, turns=3) == [2, 2, 2]

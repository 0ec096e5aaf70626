from tests.examples.test_examples import lines_of


async def test_a_caller_who_was_cut_off_during_a_refund_is_paid_once(settings):
    assert (await lines_of(settings, "pipecat_call.py"))[-3:] == [
        "Caller: I was cut off. Please refund my kettle.",
        "Agent: I have refunded the kettle.",
        "Refunds made: 1",
    ]

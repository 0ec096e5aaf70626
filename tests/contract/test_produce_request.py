"""Our encoding of Produce agrees with aiokafka's."""

from aiokafka.protocol.produce import ProduceRequest_v7, ProduceResponse_v7

from safepoint.adapters.kafka.produce_request import ProduceRequest


def test_a_request_has_the_bytes_that_aiokafka_would_send():
    batches = {"a.checkpoints": {0: b"first", 11: b""}, "a.claims": {3: b"x" * 70_000}}
    topics = [(topic, list(partitions.items())) for topic, partitions in batches.items()]
    assert ProduceRequest(1234, batches).body == ProduceRequest_v7(None, -1, 1234, topics).encode()


def test_a_response_gives_each_partitions_code_and_offset_and_the_throttle():
    topics = [("a.checkpoints", [(0, 0, 2**40, -1, 5), (11, 6, -1, -1, -1)]), ("a.claims", [(3, 0, 7, 99, 0)])]
    response = ProduceRequest.read_response(b"skip" + ProduceResponse_v7(topics, 250).encode(), 4)
    assert response.throttle_time_ms == 250
    assert response.results == {
        ("a.checkpoints", 0): (0, 2**40),
        ("a.checkpoints", 11): (6, -1),
        ("a.claims", 3): (0, 7),
    }

"""The fixtures that other tests build on."""

from aiokafka.admin import AIOKafkaAdminClient


async def test_settings_name_a_migrated_namespace(stack, settings):
    plain = stack.environment() | {"SAFEPOINT_ENCRYPTION_KEYS": "off"}
    assert plain.items() <= settings.as_environment().items()
    assert settings.lease_seconds == 1
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    await admin.start()
    try:
        assert any(settings.namespace in topic for topic in await admin.list_topics())
    finally:
        await admin.close()

"""Builds the pipeline's consumers, each with the pace that suits its work."""

from collections.abc import Callable

from safepoint.common.policy_file import load_policy
from safepoint.core.ports import Backend
from safepoint.pipeline.gate.handler import Gate
from safepoint.pipeline.hydrator.handler import Hydrator
from safepoint.pipeline.notifier.consumer import NotifierConsumer
from safepoint.pipeline.notifier.handler import Notifier
from safepoint.pipeline.notifier.settings import NotifierSettings
from safepoint.pipeline.persister.consumer import PersisterConsumer
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.runtime.consumer import Consumer
from safepoint.pipeline.runtime.handler import Handler
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.middleware import Pace
from safepoint.pipeline.tracer.handler import Tracer, exporter_from_environment
from safepoint.sdk.importing import configured_loaders
from safepoint.settings import Settings


def build_consumer(name: str, settings: Settings, backend: Backend, health: Health | None = None) -> Consumer:
    if name == "notifier":
        notifier = Notifier(backend, NotifierSettings.load().routes())
        return NotifierConsumer(settings, notifier, Pace(batch_max=500), health)
    builders: dict[str, Callable[[], tuple[Handler, Pace]]] = {
        "persister": lambda: (Persister(backend, search_turn_seconds=1), Pace(pause_ms_min=5, pause_ms_max=60)),
        "gate": lambda: (Gate(backend, load_policy(settings.config).gate), Pace(batch_max=500)),
        "hydrator": lambda: (
            Hydrator(backend, configured_loaders(settings), settings.phone_region),
            Pace(batch_max=500),
        ),
        "tracer": lambda: (Tracer(backend, exporter_from_environment()), Pace(pause_ms_min=250, pause_ms_max=500)),
    }
    return (PersisterConsumer if name == "persister" else Consumer)(settings, *builders[name](), health)

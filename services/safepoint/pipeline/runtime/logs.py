"""Logs for long-running processes: readable in a terminal, JSON anywhere else."""

import logging
import re
import sys
from typing import Any

import structlog

from safepoint.common.error_text import describe_error
from safepoint.core.control_codes import escape_line


def configure_logging(service: str) -> None:
    structlog.contextvars.bind_contextvars(service=service)
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    # The JSON is ASCII, with every control code escaped.
    renderers: list[structlog.typing.Processor] = [structlog.processors.JSONRenderer()]
    if sys.stderr.isatty():
        renderers = [lambda _, __, event: _escaped(event), structlog.dev.ConsoleRenderer()]
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*shared, _without_quoted_values],
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                _without_exception_text,
                *renderers,
            ],
        )
    )
    handler.addFilter(_should_log)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("safepoint").setLevel(logging.INFO)
    # aiokafka logs every reconnection attempt. An outage is reported once, by the code that it delays.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )


def _should_log(record: logging.LogRecord) -> bool:
    """Drop the warning about a connection that aiokafka abandoned at a deadline. The timeout is already reported."""
    return not (record.name == "asyncio" and str(record.msg).startswith("Unclosed AIOKafkaConnection"))


def _without_quoted_values(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    """Cut an asyncio message short, before it quotes a lost task's exception or a callback's arguments."""
    if event["_record"].name == "asyncio":
        event["event"] = re.split(r"[\n(<]", event["event"], maxsplit=1)[0].strip()
    return event


def _without_exception_text(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    if isinstance(caught := event.pop("exc_info", None), tuple) and caught[1] is not None:
        event["error"] = describe_error(caught[1])
    return event


def _escaped(fields: structlog.typing.EventDict) -> dict[str, Any]:
    """Escape the control codes in strings. The renderer shows any other value by its `repr`, which does the same."""
    return {name: escape_line(value) if isinstance(value, str) else value for name, value in fields.items()}


def _process(logger: Any, method: str, event: Any) -> Any:
    """Apply the process's structlog set-up. Without one, escape control codes, which the default renderer prints."""
    event = event if structlog.is_configured() else _escaped(event)
    for processor in structlog.get_config()["processors"]:
        event = processor(logger, method, event)
    return event


# Bound to the standard logger, so that inside someone else's process it follows their logging set-up.
log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("safepoint"), [_process], structlog.stdlib.BoundLogger
)

"""Logs for long-running processes: readable in a terminal, JSON anywhere else."""

import logging
import re
import sys
import traceback

import structlog

from safepoint.core.errors import EffectRejected, SafepointError


def configure_logging(service: str) -> None:
    structlog.contextvars.bind_contextvars(service=service)
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    renderer = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*shared, _without_quoted_values],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, _without_exception_text, renderer],
        )
    )
    handler.addFilter(_is_news)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("safepoint").setLevel(logging.INFO)
    # It logs every reconnection attempt. Outages are reported once, by whoever they hold up.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )


def _is_news(record: logging.LogRecord) -> bool:
    """aiokafka leaves a first connection to its finaliser if a deadline cuts it short. The deadline is reported."""
    return not (record.name == "asyncio" and str(record.msg).startswith("Unclosed AIOKafkaConnection"))


def _without_quoted_values(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    """asyncio goes on to quote a lost task's exception, or a callback's arguments."""
    if event["_record"].name == "asyncio":
        event["event"] = re.split(r"[\n(<]", event["event"], maxsplit=1)[0].strip()
    return event


def _without_exception_text(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    if isinstance(caught := event.pop("exc_info", None), tuple) and caught[1] is not None:
        event["error"] = describe_error(caught[1])
    return event


def describe_error(error: BaseException) -> str:
    """Our own errors are free of customer content. Of any other, only the type and the place are safe to log."""
    if isinstance(error, SafepointError) and not isinstance(error, EffectRejected):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    return type(error).__name__ + "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames[-1:])


# Bound to the standard logger, so that inside someone else's process it follows their logging set-up.
log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("safepoint"), wrapper_class=structlog.stdlib.BoundLogger
)

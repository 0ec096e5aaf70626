"""Maps each error to its status and to the body that every error response has."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from safepoint.common.error_text import describe_error
from safepoint.core import errors
from safepoint.core.state.values import subscript
from safepoint.pipeline.runtime.logs import log

_RETRY_AFTER = {"Retry-After": "1"}
# Python 3.13 renamed these, and the schema must not depend on the version that made it.
_PHRASES = {413: "Content Too Large", 422: "Unprocessable Content"}
# The first match wins. Every other error is a conflict with the run's state, and gets 409.
_STATUSES: list[tuple[type[errors.SafepointError], int]] = [
    (errors.Unavailable, 503),
    (errors.StateTooLarge, 413),
    (errors.MessageTooLarge, 413),
    (errors.NotFound, 404),
    (errors.InvalidArgument, 422),
    (errors.ContractViolation, 422),
    (errors.ConfigError, 503),
    (errors.BadRecord, 500),
]


class Error(BaseModel):
    code: str = Field(description="Stable. The SDK's code, where it has this error.", examples=["lease_lost"])
    message: str = Field(description="The cause and the next step, for people. It holds no customer content.")
    details: dict[str, Any] = Field({}, description="Fields that go with the code, such as `path` or `names`.")


class Problem(BaseModel):
    error: Error


class Refused(HTTPException):
    """An error that only HTTP has. For any other, raise a `SafepointError`."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, message, headers)
        self.code = code


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe these error statuses, for a route's `responses`."""
    return {
        status: {"model": Problem, "description": _PHRASES.get(status, HTTPStatus(status).phrase)}
        for status in statuses
    }


def problem_response(error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, headers = error.status_code, error.headers
        code = error.code if isinstance(error, Refused) else HTTPStatus(status).name.lower()
        body = Error(code=code, message=error.detail)
    elif isinstance(error, RequestValidationError):
        status, body = 422, _invalid(error)
    elif isinstance(error, errors.SafepointError):
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 409)
        body = Error(code=error.code, message=str(error), details=vars(error))
    else:
        log.error("request failed", error=describe_error(error))
        status, body = 500, Error(code="internal", message="The gateway failed. Its log says where.")
    if status in (429, 503) or isinstance(error, errors.RunBusy):
        headers = _RETRY_AFTER
    return Response(Problem(error=body).model_dump_json(), status, headers, "application/json")


def answer_with_problems(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        response = problem_response(error)
        if response.status_code == 405 and isinstance(route := request.scope.get("route"), APIRoute):
            # The router names only the methods of the first route on this path.
            response.headers["Allow"] = ", ".join(app.openapi()["paths"][route.path_format]).upper()
        return response

    for kind in (HTTPException, RequestValidationError, errors.SafepointError):
        app.add_exception_handler(kind, handle)


def _invalid(error: RequestValidationError) -> Error:
    first = error.errors()[0]
    where, *steps = first["loc"]
    path = where + "".join(map(subscript, steps))
    return Error(code=errors.InvalidArgument.code, message=f"Check {path}: {first['msg']}.", details={"path": path})

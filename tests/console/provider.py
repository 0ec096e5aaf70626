"""A stand-in OpenID Connect provider on loopback. It signs in whoever `claims` describes, without asking."""

import asyncio
import base64
import contextlib
import secrets
import socket
import time

import uvicorn
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey
from starlette.applications import Starlette
from starlette.datastructures import URL
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Route

CLIENT_ID, CLIENT_SECRET = "console", "client-secret"
_KEY = RSAKey.generate_key(2048, {"kid": "one"})


class StandIn:
    def __init__(self, issuer):
        self.issuer, self.claims, self.signing_key, self._grants = issuer, {}, _KEY, {}

    async def metadata(self, _):
        endpoints = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
        return JSONResponse(
            {"issuer": self.issuer, "id_token_signing_alg_values_supported": ["RS256"]}
            | {name: f"{self.issuer}/{path}" for name, path in endpoints.items()}
        )

    async def keys(self, _):
        return JSONResponse(KeySet([_KEY]).as_dict(private=False))

    async def authorize(self, request):
        code, asked = secrets.token_hex(), request.query_params
        self._grants[code] = asked
        return RedirectResponse(URL(asked["redirect_uri"]).include_query_params(code=code, state=asked["state"]))

    async def token(self, request):
        form = await request.form()
        asked = self._grants.pop(form["code"], None)
        client = "Basic " + base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        proven = asked and create_s256_code_challenge(form["code_verifier"]) == asked["code_challenge"]
        if not proven or request.headers["authorization"] != client:
            return JSONResponse({"error": "invalid_grant"}, 400)
        now = int(time.time())
        usual = {
            "iss": self.issuer,
            "aud": CLIENT_ID,
            "sub": "1",
            "iat": now,
            "exp": now + 600,
            "nonce": asked["nonce"],
        }
        id_token = jwt.encode({"alg": "RS256", "kid": "one"}, usual | self.claims, self.signing_key)
        return JSONResponse({"access_token": "access", "token_type": "Bearer", "id_token": id_token})


@contextlib.asynccontextmanager
async def stand_in_provider():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        provider = StandIn(f"http://127.0.0.1:{listener.getsockname()[1]}")
        routes = [
            Route("/.well-known/openid-configuration", provider.metadata),
            Route("/keys", provider.keys),
            Route("/authorize", provider.authorize),
            Route("/token", provider.token, methods=["POST"]),
        ]
        server = uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_config=None, lifespan="off", ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield provider
        finally:
            server.should_exit = True
            await serving

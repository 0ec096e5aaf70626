"""The local servers, with TLS, passwords and access lists. Their plain ports stay open, for setting them up."""

import shutil

from safepoint.local import free_ports
from safepoint.local.kafka import Broker
from safepoint.local.postgres import Postgres
from safepoint.local.redis import Redis
from tests.secure.certificates import Authority

# Every password in these tests has this in it, so that one search finds any leak.
SECRET = "hunter2"


def password_of(user):
    """With every character that a URL or SCRAM treats specially."""
    return f"{SECRET}/@:#?%=,{user}"


class SecuredBroker(Broker):
    def _configure(self, data_dir):
        super()._configure(data_dir)
        file = self.directory / "server.properties"
        properties = dict(line.split("=", 1) for line in file.read_text().splitlines())
        for name in ("listeners", "advertised.listeners"):
            properties[name] += "".join(f",{each}://127.0.0.1:{port}" for each, port in self.listeners.items())
        properties["listener.security.protocol.map"] += ",SASL:SASL_SSL,MUTUAL:SSL,CLEAR:SASL_PLAINTEXT"
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        plain = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_admin="{password_of("admin")}";'
        properties |= {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin;User:CN=admin",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.truststore,
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.sasl.sasl.enabled.mechanisms": "SCRAM-SHA-512,SCRAM-SHA-256,PLAIN",
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl.plain.sasl.jaas.config": plain,
            "listener.name.clear.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.clear.scram-sha-512.sasl.jaas.config": scram,
            "connection.failed.authentication.delay.ms": 0,
        }
        file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))


class SecuredRedis(Redis):
    def _prepare(self):
        return [*super()._prepare(), *(str(word) for pair in self.options.items() for word in pair)]


class SecuredPostgres(Postgres):
    def _prepare(self):
        command, owner = super()._prepare(), self.data_dir.stat()
        for source, name in zip(self.identity, ("server.crt", "server.key"), strict=True):
            copy = shutil.copy(source, self.data_dir / name)
            copy.chmod(0o600)
            shutil.chown(copy, owner.st_uid, owner.st_gid)
        rules = "host all safepoint 127.0.0.1/32 scram-sha-256\nhostssl all all 127.0.0.1/32 scram-sha-256\n"
        (self.data_dir / "pg_hba.conf").write_text(rules)
        return [*command, "--ssl=on"]


class Secured:
    """Turns a stack that has not started into a secured one."""

    def __init__(self, stack, folder):
        self.stack = stack
        self.authority, self.other_authority = Authority(folder, "ours"), Authority(folder, "theirs")
        certificate, key = self.authority.issue("server")
        *kafka_ports, self.redis_port = free_ports(4)
        self.listeners = dict(zip(("SASL", "MUTUAL", "CLEAR"), kafka_ports, strict=True))

        broker = SecuredBroker(0, stack.directory, stack.plan, stack.tools)
        broker.listeners, broker.truststore, broker.keystore = self.listeners, self.authority.file, folder / "both.pem"
        broker.keystore.write_bytes(key.read_bytes() + certificate.read_bytes())
        stack.brokers = [broker]
        stack.redis = SecuredRedis("redis", [stack.redis.port], stack.directory, stack.plan, stack.tools)
        stack.redis.options = {
            "--tls-port": self.redis_port,
            "--tls-cert-file": certificate,
            "--tls-key-file": key,
            "--tls-ca-cert-file": self.authority.file,
            "--tls-auth-clients": "no",
        }
        stack.postgres = SecuredPostgres("postgres", [stack.postgres.port], stack.directory, stack.plan, stack.tools)
        stack.postgres.identity = certificate, key

    def kafka(self, listener):
        return f"127.0.0.1:{self.listeners[listener]}"

    def redis_url(self, user, *, host="127.0.0.1", authority=None):
        return f"rediss://{user}@{host}:{self.redis_port}?ssl_ca_certs={authority or self.authority.file}"

    def postgres_url(self, user, *, host="127.0.0.1", authority=None):
        tls = f"sslmode=verify-full&sslrootcert={authority or self.authority.file}"
        return f"postgresql://{user}@{host}:{self.stack.postgres.port}/safepoint?{tls}"

    def settings(self, user, **changes):
        """TLS and a password to every server."""
        chosen = {
            "kafka": self.kafka("SASL"),
            "kafka_ca_file": self.authority.file,
            "kafka_username": user,
            "redis_url": self.redis_url(user),
            "postgres_url": self.postgres_url(user),
            "timeout_seconds": 20,
        }
        passwords = dict.fromkeys(("kafka_password", "redis_password", "postgres_password"), password_of(user))
        return self.stack.settings(**chosen | passwords | changes)

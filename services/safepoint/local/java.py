"""Finds Java and Maven on PATH, and fetches Kafka's jars with them."""

import hashlib
import os
import re
import shutil
import ssl
import struct
from pathlib import Path

from safepoint.core.errors import ConfigError
from safepoint.local.commands import run

KAFKA_VERSION = "4.4.0"
JAVA_MIN = 17
MAVEN_MIN = (3, 6, 3)

_POM = f"""\
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>safepoint</groupId>
  <artifactId>local-kafka</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <!-- Without a binding the broker logs nothing. -->
    <dependency>
      <groupId>org.apache.logging.log4j</groupId>
      <artifactId>log4j-slf4j-impl</artifactId>
      <version>2.25.5</version>
    </dependency>
  </dependencies>
</project>
"""


def java_home_on_path() -> Path | None:
    """Return the home of the `java` on PATH, if Kafka can run on it."""
    answer = _output_of(["java", "-XshowSettings:properties", "-version"], dict(os.environ))
    version = re.search(r"java\.specification\.version = (\d+)", answer)
    home = re.search(r"java\.home = (.+)", answer)
    return Path(home[1]) if version and home and int(version[1]) >= JAVA_MIN else None


def maven_on_path(java_home: Path) -> Path | None:
    found = shutil.which("mvn")
    if not found:
        return None
    answer = _output_of([found, "--batch-mode", "--version"], os.environ | {"JAVA_HOME": str(java_home)})
    version = re.search(r"Apache Maven (\d+)\.(\d+)\.(\d+)", answer)
    return Path(found).absolute() if version and tuple(map(int, version.groups())) >= MAVEN_MIN else None


def fetch_kafka(target: Path, *, maven: Path, java_home: Path, use_python_trust: bool, advice: str, lock: int) -> None:
    """Put Kafka's jars in `target`/libs. With `use_python_trust`, Java trusts what Python trusts."""
    (target / "pom.xml").write_text(_POM)
    options = "-XX:TieredStopAtLevel=1"
    if use_python_trust and (authorities := ssl.create_default_context().get_ca_certs(binary_form=True)):
        (target / "trust.jks").write_bytes(_trust_store(authorities))
        options += " -Djavax.net.ssl.trustStore=trust.jks"
    flags = ["--batch-mode", "--quiet", "--strict-checksums", f"-Dmaven.repo.local={target / 'repository'}"]
    goal = ["-DoutputDirectory=libs", "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"]
    run(
        "download Apache Kafka from Maven Central",
        [maven, *flags, *goal],
        advice=advice,
        timeout_seconds=900,
        cwd=target,
        env=os.environ | {"JAVA_HOME": str(java_home), "MAVEN_OPTS": f"{options} {os.environ.get('MAVEN_OPTS', '')}"},
        umask=0o022,
        pass_fds=[lock],
    )
    shutil.rmtree(target / "repository", ignore_errors=True)


def _trust_store(certificates: list[bytes]) -> bytes:
    """Build a JKS file of DER certificates. A downloaded JDK does not know a company's private authority."""

    def text(value: str) -> bytes:
        return struct.pack(">H", len(value)) + value.encode()

    body = struct.pack(">III", 0xFEEDFEED, 2, len(certificates))
    for number, der in enumerate(certificates):
        body += struct.pack(">I", 2) + text(f"ca{number}") + bytes(8) + text("X.509") + struct.pack(">I", len(der))
        body += der
    # The format ends with this checksum: of the password (empty here), a fixed phrase and the body.
    return body + hashlib.sha1(b"Mighty Aphrodite" + body, usedforsecurity=False).digest()


def _output_of(command: list[str], environment: dict[str, str]) -> str:
    try:
        return run("read a version", command, advice="", timeout_seconds=60, env=environment)
    except ConfigError:
        return ""

import asyncio
import datetime
import ssl
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import kit
from kit.redaction import redact
from kit.temporal import connect


def write_certificate(name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    Path("certificate.pem").write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    Path("key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))


def test_tls_and_an_api_key_come_from_the_sdks_settings(address, monkeypatch):
    """The development server has no TLS, so a relay on loopback ends it, and notes what passes."""
    write_certificate("temporal.test")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain("certificate.pem", "key.pem")
    tls.set_alpn_protocols(["h2"])
    key, sent = "a-key-from-the-profile", bytearray()
    Path("temporal.toml").write_text(f'[profile.default]\napi_key = "{key}"\n')
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", "temporal.toml")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", "certificate.pem")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")

    async def copy(reader, writer, seen):
        while data := await reader.read(65536):
            seen += data
            writer.write(data)

    async def relay(reader, writer):
        theirs, to_them = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(copy(reader, to_them, sent), copy(theirs, writer, bytearray()), return_exceptions=True)

    async def through_the_relay():
        listener = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=tls)
        try:
            return await connect(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}")
        finally:
            listener.close()

    assert asyncio.run(through_the_relay()).api_key == key
    assert sent.startswith(b"PRI * HTTP/2.0") and key not in redact(key)
    with pytest.raises(kit.KitError, match="over TLS"):
        asyncio.run(connect(address))


def test_an_unknown_namespace_is_named(address, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "elsewhere")
    with pytest.raises(kit.KitError, match=r"elsewhere.*TEMPORAL_NAMESPACE"):
        asyncio.run(connect(address))


@pytest.mark.parametrize("typed", ["", "grpc://localhost:7233", "me:hunter22@localhost:7233"])
def test_an_address_is_a_host_and_a_port(typed):
    with pytest.raises(kit.KitError, match="HOST:PORT"):
        asyncio.run(connect(typed))

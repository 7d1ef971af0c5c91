"""Taking the API's address."""

import ipaddress
import socket

from inde.artifacts.errors import IndeError
from inde.server.settings import ServeSettings


def bind_api(settings: ServeSettings) -> socket.socket:
    """Done before the model loads, so that a wrong address fails at once. Nothing connects until `listen`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_key or settings.allow_no_key):
            raise IndeError(
                f"{settings.host} is reachable from other machines, and there is no API key. "
                "Set INDE_API_KEY, or pass `--allow-no-key`."
            )
        bound = socket.socket(family, kind, protocol)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except (OSError, UnicodeError) as error:
        raise IndeError(
            f"Can't listen on {settings.host}:{settings.port} ({error}). Change --host or --port."
        ) from None
    return bound


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

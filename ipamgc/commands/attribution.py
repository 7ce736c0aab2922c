"""An Event that says who wrote to IPAM by hand."""

from contextlib import suppress

import structlog

from ipamgc import config
from ipamgc.core.times import format_rfc3339
from ipamgc.errors import RequestError
from ipamgc.kube.client import Client, read_config
from ipamgc.kube.resources import CONFIGS, EVENTS, Resource
from ipamgc.telemetry.logs import printable
from ipamgc.timing import wall_clock

log = structlog.get_logger()

_WHO_AM_I = Resource("authentication.k8s.io", "v1", "selfsubjectreviews", "SelfSubjectReview")
_LONGEST_MESSAGE = 1024


async def _user_name(client: Client) -> str:
    """As the API server knows it. Before Kubernetes 1.28, as the kubeconfig does."""
    review = {"apiVersion": _WHO_AM_I.api_version, "kind": _WHO_AM_I.kind}
    with suppress(RequestError, KeyError):
        answer = await client.json("create", _WHO_AM_I.collection(), body=review)
        return str(answer["status"]["userInfo"]["username"])
    return client.connection.user


async def leave_event(client: Client, reason: str, what: str) -> None:
    """On the IPAMGCConfig, if the user may create Events. The writes stand either way."""
    subject = {"apiVersion": CONFIGS.api_version, "kind": CONFIGS.kind, "name": config.NAME}
    with suppress(RequestError):
        if body := await read_config(client):
            subject["uid"] = body["metadata"]["uid"]
    now = format_rfc3339(wall_clock())
    event = {
        "metadata": {"generateName": "ipamgc-"},
        "involvedObject": subject,
        "type": "Normal",
        "reason": reason,
        "message": printable(f"{await _user_name(client)} {what}")[:_LONGEST_MESSAGE],
        "source": {"component": "ipamgc-cli"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await client.json("create", EVENTS.collection("default"), body=event)
    except RequestError as error:
        log.info("no Event was left", error=str(error))

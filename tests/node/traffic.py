"""Who answers on an address. Each of the scenarios' pods serves its own name and its node's."""

import http.client

from tests.node import isolation
from tests.node.cluster import nothing_left, together

PORT, NOBODY = 8080, "nobody"
SERVE = f"""mkdir -p /www; echo -n "default/$POD@$NODE" > /www/index.html; trap exit TERM
    httpd -f -p {PORT} -h /www & wait"""


def _ask(question):
    source, address = question
    isolation.enter_network(source.network)
    connection = http.client.HTTPConnection(address, PORT, timeout=2)
    try:
        connection.request("GET", "/")
        return connection.getresponse().read().decode()
    except (OSError, http.client.HTTPException):
        return NOBODY
    finally:
        connection.close()


def answers(sources, addresses):
    """All who answer on these addresses, asked from each of these sandboxes or nodes."""
    return set(together(_ask, [(source, ip) for source in sources for ip in addresses]))


def answered_by(identity, sources, addresses, timeout=60):
    """Waits until nobody else answers there."""
    nothing_left(lambda: answers(sources, addresses) ^ {identity}, timeout)


def faults(cluster, nodes=None):
    """Each of these nodes, and one dual-stack pod on each, asks at every address of their pods."""
    nodes = nodes or cluster.nodes
    servers = [box for node in nodes for box in node.sandboxes() if box.pod.startswith("default/")]
    assert servers, "there is nobody to ask"
    sources = {node.name: node for node in nodes}
    dual_stack = {box.node: box for box in servers if len(box.addresses) == 2}
    sources |= {box.identity: box for box in dual_stack.values()}
    asked = [(name, box, ip) for name in sources for box in servers for ip in box.addresses]
    heard = together(_ask, [(sources[name], ip) for name, _, ip in asked])
    return [
        f"{name} asked for {box.identity} at {ip}, and {answer} answered"
        for (name, box, ip), answer in zip(asked, heard, strict=True)
        if answer != box.identity
    ]


def flows(cluster, nodes=None, timeout=60):
    """Waits until each pod, and only that pod, answers on its addresses."""
    nothing_left(lambda: faults(cluster, nodes), timeout)

"""The `sitecustomize` of the tests' Ray processes, which keeps them to the cluster's addresses.

To learn its own address, Ray asks the kernel for the route to a public DNS server, and has no
setting for another. Here it asks for the route to the head.
"""

import os

from ray._private import services

_from_perspective = services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = lambda address=None: _from_perspective(
    address or os.environ["TEST_RAY_HEAD"]
)

"""A further node for a cluster on loopback. `ray start --address` makes one only if Ray may use the network."""

import json
import os
import signal
import sys
import time

from snapsde_cluster.nodes import LOOPBACK, READY, Offer
from snapsde_cluster.settings import OBJECT_STORE_BYTES


def main(head: str, offer: Offer) -> None:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=head,
        node_ip_address=LOOPBACK,
        num_cpus=offer.cpus,
        num_gpus=offer.gpus,
        memory=offer.memory and int(offer.memory * 2**30),
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=f"{os.environ['RAY_TMPDIR']}/ray",
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    node = Node(settings, head=False)
    print(READY, flush=True)
    while not node.dead_processes():
        time.sleep(1)


if __name__ == "__main__":
    main(sys.argv[1], Offer(**json.loads(sys.argv[2])))

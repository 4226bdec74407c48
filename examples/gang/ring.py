"""Add up one number from each member of a gang, by passing them round a ring."""

import os
import socket
import time

Address = tuple[str, int]


def dial(address: Address) -> socket.socket:
    """Wait for a neighbour to listen. If it dies instead, Bobbin stops the whole gang."""
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.05)


def all_reduce(members: list[Address], rank: int, value: int) -> int:
    family, _, _, _, own = socket.getaddrinfo(*members[rank], type=socket.SOCK_STREAM)[0]
    with socket.create_server(own, family=family) as server, dial(members[(rank + 1) % len(members)]) as right:
        with server.accept()[0] as left, left.makefile() as received:
            total = value
            for _ in members[1:]:
                right.sendall(b"%d\n" % value)
                value = int(received.readline())
                total += value
            return total


def main() -> None:
    hosts, port = os.environ["BOBBIN_GANG_HOSTS"].split(","), int(os.environ["BOBBIN_GANG_PORT"])
    rank = int(os.environ["BOBBIN_TASK_INDEX"])
    total = all_reduce([(host, port + i) for i, host in enumerate(hosts)], rank, 10**rank)
    print(f"member {rank} on {os.environ['BOBBIN_NODE']}: the sum is {total}")


if __name__ == "__main__":
    main()

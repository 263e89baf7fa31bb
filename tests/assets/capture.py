"""capture.py DEVICE FILE: writes the packets that pass a device, one after another, into a file."""

import socket
import sys

ETH_P_ALL = 0x0003
MAX_PACKET_BYTES = 65536


def main(device: str, path: str) -> None:
    packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
    packets.bind((device, ETH_P_ALL))
    with open(path, "wb", buffering=0) as file:
        while True:
            file.write(packets.recv(MAX_PACKET_BYTES))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])

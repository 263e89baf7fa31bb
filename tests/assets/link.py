"""A delay line: link.py DEVICE SECONDS LOSS. It writes each packet of a new TUN device back, later or never."""

import asyncio
import fcntl
import os
import random
import struct
import sys

TUNSETIFF = 0x400454CA
IFF_TUN = 0x0001
IFF_NO_PI = 0x1000
MAX_PACKET_BYTES = 65536


def main(name: str, delay: float, loss: float) -> None:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    chance = random.Random(1)
    loop = asyncio.new_event_loop()

    def take_packet() -> None:
        packet = os.read(device, MAX_PACKET_BYTES)
        is_ipv4 = packet[0] >> 4 == 4
        if is_ipv4 and chance.random() >= loss:
            loop.call_later(delay, os.write, device, packet)

    loop.add_reader(device, take_packet)
    loop.run_forever()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]))

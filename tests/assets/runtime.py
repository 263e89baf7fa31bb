"""The lab's container runtime: runtime.py SETTINGS_JSON CRUN_ARGUMENT...

It is crun without cgroups. The lab's image is only a skeleton, so the host's folders
are mounted into each of its containers just before it is created.
"""

import json
import os
import sys

# A head that is starting would otherwise starve the requests of another cluster.
# The kernel lets a session lower its priority only ten times a second, machine-wide.
LOWER_PRIORITY = """for _ in 1 2 3 4 5; do echo 8 2>/dev/null >/proc/self/autogroup && break; sleep 0.1; done
exec nice -n 8 "$@"
"""


def prepare(bundle: str, mounts: dict[str, str], has_one_user: bool) -> None:
    path = os.path.join(bundle, "config.json")
    with open(path) as file:
        spec = json.load(file)
    spec["linux"].pop("resources", None)
    spec["mounts"] = [mount for mount in spec["mounts"] if mount.get("type") != "cgroup"]
    if "ray start --head" in spec["process"]["args"][-1]:
        spec["process"]["args"][:0] = ["/bin/sh", "-c", LOWER_PRIORITY, "sh"]
    if has_one_user:
        spec["process"]["user"] = {"uid": 0, "gid": 0}
        for mount in spec["mounts"]:
            mount["options"] = [option for option in mount.get("options", []) if option != "gid=5"]
    is_skeleton = "LAB_SKELETON=1" in spec["process"]["env"]
    for destination, source in mounts.items() if is_skeleton else []:
        spec["mounts"].append(
            {"destination": destination, "source": source, "type": "bind", "options": ["rbind", "ro"]}
        )
    with open(path, "w") as file:
        json.dump(spec, file)


if __name__ == "__main__":
    arguments = sys.argv[2:]
    if "create" in arguments:
        with open(sys.argv[1]) as settings:
            prepare(arguments[arguments.index("--bundle") + 1], **json.load(settings))
    os.execvp("crun", ["crun", "--cgroup-manager=disabled", *arguments])

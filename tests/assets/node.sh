#!/usr/bin/env bash
# Process 1 of a node's own pid, mount and network namespaces: killing it kills the whole node. It runs in the node's
# state folder. Without POD_RANGE it starts only etcd and the API server, and without RUNS_API only what runs pods.
set -euo pipefail
: "${NAME:?}" "${ADDRESS:?}" "${HUB:?}" "${LOGS:?}" "${IMAGE:?}" "${RUNS_API:?}"

run() { "$@" >>"$LOGS/$1.log" 2>&1 & }
wait_for() { until "$@" >/dev/null 2>&1; do sleep 0.2; done; }

wait_for ip link show eth0
ip link set lo up
ip address add "$ADDRESS/24" dev eth0
ip link set eth0 up
ip route add default via "$HUB"

if "$RUNS_API"; then
  run etcd --data-dir etcd
  # The packaged etcd sends no progress notifications, without which the watch cache fails streaming lists.
  run kube-apiserver --etcd-servers http://127.0.0.1:2379 --watch-cache=false --advertise-address "$ADDRESS" \
    --authorization-mode RBAC --token-auth-file tokens.csv --tls-cert-file tls.crt --tls-private-key-file tls.key \
    --service-account-key-file tls.crt --service-account-signing-key-file tls.key \
    --service-account-issuer https://kubernetes.default.svc --service-cluster-ip-range 10.96.0.0/16 \
    --kubelet-preferred-address-types InternalIP --enable-admission-plugins OwnerReferencesPermissionEnforcement
fi

if [ -n "${POD_RANGE:-}" ]; then
  hostname "$NAME"
  mount --make-rshared /
  mount -t tmpfs none /run
  mount -t tmpfs none /var/lib
  mount --bind "$LOGS" /var/log
  # crun refuses hybrid cgroups even with cgroups off.
  [ ! -d /sys/fs/cgroup/unified ] || mount -t tmpfs none /sys/fs/cgroup/unified

  run containerd --config containerd.toml
  wait_for ctr --namespace k8s.io images import "$IMAGE"
  wait_for kubectl --kubeconfig kubeconfig get --raw /readyz
  marks=()
  if "$RUNS_API"; then
    run kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --root-ca-file ca.crt \
      --service-account-private-key-file tls.key --flex-volume-plugin-dir /run/flex
    run kube-scheduler --kubeconfig kubeconfig --leader-elect=false
  else
    marks=(--node-labels lab/extra=true --register-with-taints lab/extra=true:NoSchedule)
  fi
  run kube-proxy --kubeconfig kubeconfig --proxy-mode nftables --cluster-cidr "$POD_RANGE" --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
  run coredns -conf Corefile
  run kubelet --kubeconfig kubeconfig --config kubelet.json --node-ip "$ADDRESS" --root-dir "$PWD/kubelet" \
    --volume-plugin-dir /run/flex "${marks[@]}"
fi
wait

name: Prepare the lab
description: Installs Rust, and lets the lab have its namespaces and its bridges
runs:
  using: composite
  steps:
    - shell: bash
      run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
    - shell: bash
      run: |
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
        sudo modprobe -a bridge veth nf_tables
